"""Events as the profilers of PyTorch and Paddle write them."""


def profile(*events, **top):
    return {"schemaVersion": 1, **top, "traceEvents": list(events)}


def span(name, ts, dur, tid=1):
    return {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur}


def memory(ts, change, address=None, total=None, reserved=None, device=0, **more):
    args = {"Bytes": change, "Device Type": int(device >= 0), "Device Id": device}
    args |= {"Addr": address, "Total Allocated": total, "Total Reserved": reserved}
    args = {key: value for key, value in args.items() if value is not None}
    return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": ts, "args": args} | more


def paddle_memory(ts, change, address, total, place="Place(cpu)"):
    args = {"place": place, "addr": str(address), "increase_bytes": change}
    args |= {"current_allocated": total, "current_reserved": 4096}
    return memory(ts, change, args=args, tid="1(C++)", cat="Allocate" if change > 0 else "Free")
