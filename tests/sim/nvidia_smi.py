"""`nvidia-smi --query-gpu=FIELDS [--id=GPU] --format=csv,noheader,nounits`, on the simulator."""

import argparse
import ctypes
import sys

nvml = ctypes.CDLL("libnvidia-ml.so.1")
#: The size of nvmlMemory_v2_t, and its version.
MEMORY_V2 = 40 | 2 << 24


def describe(index):
    device, memory = ctypes.c_void_p(), (ctypes.c_uint64 * 5)(MEMORY_V2)
    uuid, name = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
        return None
    nvml.nvmlDeviceGetUUID(device, uuid, len(uuid))
    nvml.nvmlDeviceGetName(device, name, len(name))
    failed = nvml.nvmlDeviceGetMemoryInfo_v2(device, memory)
    fields = {"index": str(index), "uuid": uuid.value.decode(), "name": name.value.decode()}
    for field, nbytes in zip(("total", "reserved", "free", "used"), memory[1:], strict=True):
        fields[f"memory.{field}"] = "[N/A]" if failed else str(nbytes >> 20)
    return fields


def main():
    parser = argparse.ArgumentParser("nvidia-smi", description=__doc__)
    parser.add_argument("--query-gpu", required=True)
    parser.add_argument("--id")
    parser.add_argument("--format", required=True, choices=["csv,noheader,nounits", "csv,noheader"])
    asked, count = parser.parse_args(), ctypes.c_uint()
    if code := nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        sys.exit(f"Failed to initialize NVML: error {code}")
    for gpu in filter(None, map(describe, range(count.value))):
        gpu["count"] = str(count.value)
        if asked.id in (None, gpu["index"], gpu["uuid"]):
            print(*(gpu[field] for field in asked.query_gpu.split(",")), sep=", ")


if __name__ == "__main__":
    main()
