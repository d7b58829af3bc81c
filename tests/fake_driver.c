/* Built as both libcuda.so.1 and libnvidia-ml.so.1: three cards, a MIG slice of the last, and
   then a V100, a GB10 and a vGPU. CUDA numbers them as CUDA_VISIBLE_DEVICES says, and NVML ignores
   that. The NVML is an old one, without the newer names for temperature, memory and throttling.
   FAKE_COMPUTE_MODE, FAKE_MPS, FAKE_CUDA_VERSION and FAKE_NVML_ERROR change its answers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLICE = 3, V100, GB10, VGPU };
enum { INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, NO_DEVICE = 100 };
static const char *names[] = {"NVIDIA H100 80GB HBM3", "NVIDIA H100 80GB HBM3", "NVIDIA H200",
                              "NVIDIA H200 MIG 1g.18gb", "Tesla V100-SXM2-16GB", "NVIDIA GB10",
                              "NVIDIA H100XM-20C"};
static int visible[8], count;

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int cuInit(unsigned flags) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  for (count = 0; list && *list; list++)
    if (*list != ',') visible[count++] = *list - '0';
  return count ? 0 : NO_DEVICE;
}
int cuGetErrorString(int error, const char **text) { *text = "no device is detected"; return 0; }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA_VERSION", 12080); return 0; }
int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *card, int index) { *card = visible[index]; return 0; }
int cuDeviceGetName(char *out, int size, int card) { strncpy(out, names[card], size); return 0; }
int cuDeviceGetUuid_v2(char *out, int card) { memset(out, 0xa0 + card, 16); return 0; }
int cuDeviceTotalMem_v2(size_t *out, int card) { *out = 80ul << 30; return 0; }
int cuDeviceGetAttribute(int *out, int code, int card) {
  switch (code) {
    case 16: *out = card == SLICE ? 16 : 132; return 0;
    case 18: *out = card == GB10; return 0;
    case 20: *out = setting("FAKE_COMPUTE_MODE", 0); return 0;
    case 38: *out = 50 << 20; return 0;
    case 75: *out = card == V100 ? 7 : card == GB10 ? 12 : 9; return 0;
    case 76: *out = card == GB10; return 0;
    case 133: *out = 1; return !getenv("FAKE_MPS"); /* an invalid value before CUDA 12.3 */
  }
  return 1;
}

/* A handle is its card's number plus one. A slice and a vGPU answer only for their memory, and a
   GB10 does not answer for that. */
#define CARD ((unsigned)handle - 1)
#define ANSWER(...) { if (CARD == SLICE || CARD == VGPU) return UNSUPPORTED; __VA_ARGS__; return 0; }
typedef unsigned long long wide;

int nvmlInitWithFlags(unsigned flags) { return setting("FAKE_NVML_ERROR", 0); }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strncpy(out, "570.1", size); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  *handle = uuid[5] - '0' + 1;
  return strncmp(uuid, *handle - 1 == SLICE ? "MIG-a" : "GPU-a", 5) ? NOT_FOUND : 0;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long handle, long *parent) {
  *parent = handle - 1;
  return CARD == SLICE ? 0 : INVALID;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(long handle, char *out, unsigned size) { strncpy(out, names[CARD], size); return 0; }
int nvmlDeviceGetVirtualizationMode(long handle, unsigned *out) { *out = CARD == VGPU ? 2 : 0; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, wide *out) {
  if (CARD == GB10) return UNSUPPORTED;
  out[0] = 80ul << 30, out[2] = 1000 + CARD;
  return 0;
}
int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *out) ANSWER(*out = 40 + CARD)
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, wide *out) ANSWER(*out = CARD == 1 ? 0x21 : 1)
int nvmlDeviceGetEnforcedPowerLimit(long handle, unsigned *out) ANSWER(*out = 700000 - 100000 * CARD)
int nvmlDeviceGetPowerManagementDefaultLimit(long handle, unsigned *out) ANSWER(*out = 700000)
int nvmlDeviceGetTemperatureThreshold(long handle, int kind, unsigned *out) ANSWER(*out = kind == 1 ? 89 : 92)
int nvmlDeviceGetEccMode(long handle, unsigned *now, unsigned *next) ANSWER(*now = 1; *next = 0)
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *next) ANSWER(*now = *next = CARD == 2)
int nvmlDeviceGetTotalEccErrors(long handle, int uncorrected, int lifetime, wide *out)
    ANSWER(*out = CARD * (uncorrected ? 1 + lifetime : 30))
int nvmlDeviceGetRemappedRows(long handle, unsigned *one, unsigned *many, unsigned *pending, unsigned *failed)
    ANSWER(*one = 3 * CARD; *many = *pending = CARD; *failed = 0)
int nvmlDeviceGetCurrPcieLinkGeneration(long handle, unsigned *out) ANSWER(*out = 4)
int nvmlDeviceGetMaxPcieLinkGeneration(long handle, unsigned *out) ANSWER(*out = 5)
int nvmlDeviceGetCurrPcieLinkWidth(long handle, unsigned *out) ANSWER(*out = 16 >> CARD)
int nvmlDeviceGetMaxPcieLinkWidth(long handle, unsigned *out) ANSWER(*out = 16)
