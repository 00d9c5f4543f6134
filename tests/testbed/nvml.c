/* A stand-in for NVIDIA's management library. Its GPUs are files in the folder that NVML_STAND_IN names:
 *
 *   gpuN        use used total throttle_reasons uncorrected_errors is_lost hangs
 *   gpuN.procs  a line for each process: pid bytes
 *   xids        a line for each event, appended: gpu xid
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15, MOST_GPUS = 16 };
typedef unsigned long long u64;
typedef struct { u64 use, used, total, reasons, errors, is_lost, hangs; } State;
typedef struct { unsigned pid; u64 bytes; unsigned instance, compute_instance; } Process;
typedef struct { int *gpu; u64 type, data; unsigned instance, compute_instance; } Event;

static int gpus[MOST_GPUS];
static long xids_read;

static FILE *open_file(const char *pattern, int index) {
    char name[64], path[4096];
    snprintf(name, sizeof name, pattern, index);
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_STAND_IN"), name);
    return fopen(path, "r");
}

static int read_state(int *gpu, State *s) {
    do {
        FILE *file = open_file("gpu%d", *gpu);
        if (!file) return GPU_IS_LOST;
        fscanf(file, "%llu %llu %llu %llu %llu %llu %llu",
               &s->use, &s->used, &s->total, &s->reasons, &s->errors, &s->is_lost, &s->hangs);
        fclose(file);
    } while (s->hangs && !usleep(50000));
    return s->is_lost ? GPU_IS_LOST : OK;
}

#define STATE State s; int failure = read_state(gpu, &s); if (failure) return failure

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    FILE *file;
    for (*count = 0; *count < MOST_GPUS && (file = open_file("gpu%d", *count)); ++*count) fclose(file);
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) { gpus[index] = index; *gpu = gpus + index; return OK; }
int nvmlDeviceGetUUID(int *gpu, char *text, unsigned size) { snprintf(text, size, "GPU-stand-in-%d", *gpu); return OK; }
int nvmlDeviceGetName(int *gpu, char *text, unsigned size) { snprintf(text, size, "NVIDIA H100"); return OK; }
int nvmlDeviceGetMinorNumber(int *gpu, unsigned *minor) { *minor = *gpu; return OK; }
int nvmlDeviceGetUtilizationRates(int *gpu, unsigned *rates) { STATE; rates[0] = rates[1] = s.use; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(int *gpu, u64 *reasons) { STATE; *reasons = s.reasons; return OK; }
int nvmlDeviceGetTotalEccErrors(int *gpu, int kind, int counter, u64 *count) { STATE; *count = s.errors; return OK; }

int nvmlDeviceGetMemoryInfo(int *gpu, u64 *memory) {
    STATE;
    memory[0] = s.total, memory[1] = s.total - s.used, memory[2] = s.used;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *gpu, unsigned *count, Process *processes) {
    STATE;
    unsigned room = *count;
    Process one = {0};
    FILE *file = open_file("gpu%d.procs", *gpu);
    for (*count = 0; file && fscanf(file, "%u %llu", &one.pid, &one.bytes) == 2; ++*count)
        if (*count < room) processes[*count] = one;
    if (file) fclose(file);
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlEventSetCreate(void **set) { *set = gpus; return OK; }

int nvmlDeviceRegisterEvents(int *gpu, u64 types, void *set) {
    FILE *file = open_file("xids", 0); /* As with the real one, earlier events are not told. */
    if (file) fseek(file, 0, SEEK_END), xids_read = ftell(file), fclose(file);
    return OK;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0; waited <= milliseconds; waited += 50, usleep(50000)) {
        int index, found = 0;
        FILE *file = open_file("xids", 0);
        if (!file) continue;
        fseek(file, xids_read, SEEK_SET);
        if ((found = fscanf(file, "%d %llu", &index, &event->data) == 2)) xids_read = ftell(file);
        fclose(file);
        if (found) return event->gpu = gpus + index, event->type = 8, OK;
    }
    return TIMEOUT;
}
