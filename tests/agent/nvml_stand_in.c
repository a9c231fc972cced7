/* Stands in for libnvidia-ml with two GPUs. "GPU-bad" is hot, and fails after its first sample. */
#include <stdint.h>
#include <string.h>

typedef unsigned long long u64;
typedef struct { void *device; u64 type, data; unsigned gpu_instance, compute_instance; } event;
#define GOOD ((void *)0x7f0000001000)
#define BAD ((void *)0x7f0000002000)
static int samples, registered, delivered;

int nvmlInit_v2(void) { return 0; }
int nvmlEventSetCreate(void **set) { *set = &registered; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    *device = !strcmp(uuid, "GPU-good") ? GOOD : !strcmp(uuid, "GPU-bad") ? BAD : 0;
    return *device ? 0 : 6;
}
int nvmlDeviceRegisterEvents(void *device, u64 types, void *set) {
    registered |= device == BAD && types == 8 && set == &registered;
    return 0;
}
int nvmlEventSetWait_v2(void *set, event *out, unsigned timeout_ms) {
    if (!registered || !samples || delivered++) return 10;
    *out = (event){BAD, 8, 79};
    return 0;
}
int nvmlDeviceGetIndex(void *device, unsigned *index) { *index = device == BAD ? 5 : 2; return 0; }
int nvmlDeviceGetUtilizationRates(void *device, unsigned *rates) { rates[0] = 97; rates[1] = 40; return 0; }
int nvmlDeviceGetMemoryInfo(void *device, u64 *memory) {
    memory[0] = 80ULL << 30; memory[1] = 10ULL << 30; memory[2] = 70ULL << 30;
    return 0;
}
int nvmlDeviceGetTemperature(void *device, int sensor, unsigned *degrees) {
    *degrees = device == BAD ? 91 : 60;
    return sensor ? 2 : 0;
}
int nvmlDeviceGetClockInfo(void *device, int type, unsigned *mhz) { return 3; /* Not supported. */ }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, u64 *reasons) {
    *reasons = device == BAD ? 0x40 : 0x4;
    return 0;
}
int nvmlDeviceGetTotalEccErrors(void *device, int type, int counter, u64 *count) {
    *count = device == BAD ? 3 + samples++ : 3;
    return type == 1 && counter == 0 ? 0 : 2;
}
