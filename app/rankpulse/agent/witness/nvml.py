"""The few NVML calls that the witness needs, through ctypes."""

from __future__ import annotations

import ctypes
from typing import Any

_SUCCESS, _GPU_IS_LOST = 0, 15
_TEMPERATURE_GPU, _CLOCK_SM, _UNCORRECTED, _VOLATILE = 0, 1, 1, 0
_XID_EVENTS = 0x8
# A software power cap is left out: it is how a busy GPU normally runs.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class _Event(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_void_p),
        ("kind", ctypes.c_ulonglong),
        ("data", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


class Nvml:
    def __init__(self, library: str = "libnvidia-ml.so.1") -> None:
        """Raise OSError where there is no working NVIDIA driver."""
        self._library = ctypes.CDLL(library)
        if self._call("nvmlInit_v2") != _SUCCESS:
            raise OSError("NVML did not start")
        self._events = ctypes.c_void_p()
        self._call("nvmlEventSetCreate", ctypes.byref(self._events))
        self._devices: dict[str, ctypes.c_void_p] = {}
        self._ecc_at_start: dict[str, int] = {}
        self._xids: dict[int | None, list[int]] = {}

    def sample(self, uuid: str) -> dict[str, Any] | None:
        """By UUID, which unlike an index means the same under any CUDA_VISIBLE_DEVICES."""
        device = self._device(uuid)
        if device is None:
            return None
        self._collect_xids()
        uint, big = ctypes.c_uint, ctypes.c_ulonglong
        usage = self._get("UtilizationRates", device, uint * 2)
        memory = self._get("MemoryInfo", device, big * 3)
        reasons = self._number("CurrentClocksThrottleReasons", device, big) or 0
        ecc = self._number("TotalEccErrors", device, big, _UNCORRECTED, _VOLATILE) or 0
        probe = self._call("nvmlDeviceGetIndex", device, ctypes.byref(uint()))
        return {
            "index": self._number("Index", device, uint),
            "utilisation": usage[0] if usage else None,
            "memory_total": memory[0] if memory else None,
            "memory_used": memory[2] if memory else None,
            "temperature": self._number("Temperature", device, uint, _TEMPERATURE_GPU),
            "clock": self._number("ClockInfo", device, uint, _CLOCK_SM),
            "throttled": sorted({name for bit, name in _THROTTLES.items() if reasons & bit}),
            "ecc_errors": max(0, ecc - self._ecc_at_start.setdefault(uuid, ecc)),
            "xids": list(self._xids.get(device.value, ())),
            "lost": probe == _GPU_IS_LOST,
        }

    def _device(self, uuid: str) -> ctypes.c_void_p | None:
        if uuid not in self._devices:
            device = ctypes.c_void_p()
            if self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(device)):
                return None
            self._devices[uuid] = device
            kinds = ctypes.c_ulonglong(_XID_EVENTS)
            self._call("nvmlDeviceRegisterEvents", device, kinds, self._events)
        return self._devices[uuid]

    def _collect_xids(self) -> None:
        event = _Event()
        for _ in range(64):
            if self._call("nvmlEventSetWait_v2", self._events, ctypes.byref(event), 0):
                return
            seen = self._xids.setdefault(event.device, [])
            if event.data not in seen and len(seen) < 16:
                seen.append(event.data)

    def _number(self, name: str, device: Any, kind: Any, *options: int) -> int | None:
        result = self._get(name, device, kind * 1, *options)
        return result[0] if result else None

    def _get(self, name: str, device: Any, kind: Any, *options: int) -> list[int] | None:
        result = kind()
        failed = self._call(f"nvmlDeviceGet{name}", device, *options, ctypes.byref(result))
        return None if failed else list(result)

    def _call(self, name: str, *args: Any) -> int:
        function = getattr(self._library, name, None)
        return -1 if function is None else int(function(*args))
