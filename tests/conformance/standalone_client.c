/* One standalone inference from C, compiled against the real cudla.h.
 *
 * It takes the liberties that NVIDIA's samples take: it submits before it signals, leaves conflict lists
 * uninitialised and frees them after success, frees the loadable's bytes before unloading, and clears its
 * fences after their objects and module are gone.
 */
#include <cudla.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NvSci's headers are not public, so its few calls are declared here. */
typedef struct { int key; const void *value; size_t length; } Pair;
typedef struct { uint64_t opaque[6]; } Fence;
#define FAMILY(F) \
    int F##ModuleOpen(void **); void F##ModuleClose(void *); \
    int F##AttrListCreate(void *, void **); void F##AttrListFree(void *); \
    int F##AttrListSetAttrs(void *, Pair *, size_t); int F##AttrListReconcile(void **, size_t, void **, void **); \
    int F##ObjAlloc(void *, void **); void F##ObjFree(void *);
FAMILY(NvSciBuf)
FAMILY(NvSciSync)
int NvSciBufObjGetCpuPtr(void *, void **);
int NvSciSyncCpuWaitContextAlloc(void *, void **);
void NvSciSyncCpuWaitContextFree(void *);
int NvSciSyncObjGenerateFence(void *, Fence *);
int NvSciSyncObjSignal(void *);
int NvSciSyncFenceWait(const Fence *, void *, int64_t);
void NvSciSyncFenceClear(Fence *);

#define MOST_TENSORS 8
#define PAIR(key, value) {key, &value, sizeof value}
#define TRY(call) do { int s = (call); if (s) { fprintf(stderr, "%s: %d\n", #call, s); exit(1); } } while (0)

typedef struct { void *object, *cpu; uint64_t *dla; size_t size; } Buffer;
typedef struct { void *object; uint64_t *dla; } Sync;

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    TRY(!file || fseek(file, 0, SEEK_END));
    void *content = malloc(*size = ftell(file));
    rewind(file);
    TRY(fread(content, 1, *size, file) != *size || fclose(file));
    return content;
}

static Buffer make_buffer(cudlaDevHandle device, void *module, uint64_t size) {
    uint32_t tensor = 3, int8 = 2, one = 1, read_write = 3;
    uint64_t alignment = 512;
    bool yes = true;
    Pair pairs[] = {PAIR(1, tensor), PAIR(0x30000, int8), PAIR(0x30001, one), PAIR(0x30002, size),
                    PAIR(0x30003, one), PAIR(0x30006, alignment), PAIR(3, read_write), PAIR(2, yes)};
    void *list, *reconciled, *conflicts = (void *)0xbad;
    Buffer buffer = {.size = size};
    TRY(NvSciBufAttrListCreate(module, &list));
    TRY(NvSciBufAttrListSetAttrs(list, pairs, sizeof pairs / sizeof *pairs));
    TRY(NvSciBufAttrListReconcile(&list, 1, &reconciled, &conflicts));
    TRY(NvSciBufObjAlloc(reconciled, &buffer.object));
    NvSciBufAttrListFree(list), NvSciBufAttrListFree(reconciled), NvSciBufAttrListFree(conflicts);
    cudlaExternalMemoryHandleDesc description = {.extBufObject = buffer.object, .size = size};
    TRY(cudlaImportExternalMemory(device, &description, &buffer.dla, 0));
    TRY(NvSciBufObjGetCpuPtr(buffer.object, &buffer.cpu));
    memset(buffer.cpu, 0, size);
    return buffer;
}

static Sync make_sync(cudlaDevHandle device, void *module, uint32_t dla_role) {
    uint64_t cpu_role = dla_role == CUDLA_NVSCISYNC_ATTR_WAIT ? 2 : 1;
    bool yes = true;
    Pair pairs[] = {PAIR(1, yes), PAIR(2, cpu_role)};
    void *lists[2], *reconciled, *conflicts = (void *)0xbad;
    Sync sync;
    TRY(NvSciSyncAttrListCreate(module, &lists[0]) || NvSciSyncAttrListCreate(module, &lists[1]));
    TRY(NvSciSyncAttrListSetAttrs(lists[0], pairs, 2));
    TRY(cudlaGetNvSciSyncAttributes(lists[1], dla_role));
    TRY(NvSciSyncAttrListReconcile(lists, 2, &reconciled, &conflicts));
    TRY(NvSciSyncObjAlloc(reconciled, &sync.object));
    NvSciSyncAttrListFree(lists[0]), NvSciSyncAttrListFree(lists[1]);
    NvSciSyncAttrListFree(reconciled), NvSciSyncAttrListFree(conflicts);
    cudlaExternalSemaphoreHandleDesc description = {.extSyncObject = sync.object};
    TRY(cudlaImportExternalSemaphore(device, &description, &sync.dla, 0));
    return sync;
}

/* `golden` names the input files, then the output files, in binding order. Returns how many outputs differ. */
int run(const char *loadable, const char **golden) {
    cudlaDevHandle device;
    cudlaModule module;
    size_t size;
    void *content = read_file(loadable, &size), *buffers, *syncs, *context;
    TRY(cudlaCreateDevice(0, &device, CUDLA_STANDALONE));
    TRY(cudlaModuleLoadFromMemory(device, content, size, &module, 0));

    cudlaModuleAttribute attribute;
    cudlaModuleTensorDescriptor tensors[MOST_TENSORS];
    TRY(cudlaModuleGetAttributes(module, CUDLA_NUM_INPUT_TENSORS, &attribute));
    uint32_t inputs = attribute.numInputTensors;
    TRY(cudlaModuleGetAttributes(module, CUDLA_NUM_OUTPUT_TENSORS, &attribute));
    uint32_t all = inputs + attribute.numOutputTensors;
    TRY(all > MOST_TENSORS);
    attribute.inputTensorDesc = tensors;
    TRY(cudlaModuleGetAttributes(module, CUDLA_INPUT_TENSOR_DESCRIPTORS, &attribute));
    attribute.outputTensorDesc = tensors + inputs;
    TRY(cudlaModuleGetAttributes(module, CUDLA_OUTPUT_TENSOR_DESCRIPTORS, &attribute));

    Buffer memory[MOST_TENSORS];
    uint64_t *pointers[MOST_TENSORS];
    void *expected[MOST_TENSORS];
    TRY(NvSciBufModuleOpen(&buffers) || NvSciSyncModuleOpen(&syncs));
    TRY(NvSciSyncCpuWaitContextAlloc(syncs, &context));
    for (uint32_t i = 0; i < all; i++) {
        memory[i] = make_buffer(device, buffers, tensors[i].size);
        pointers[i] = memory[i].dla;
        expected[i] = read_file(golden[i], &size);
        TRY(size != memory[i].size);
    }
    Sync start = make_sync(device, syncs, CUDLA_NVSCISYNC_ATTR_WAIT);
    Sync done = make_sync(device, syncs, CUDLA_NVSCISYNC_ATTR_SIGNAL);

    Fence before = {0}, after = {0};
    TRY(NvSciSyncObjGenerateFence(start.object, &before));
    CudlaFence wait_for = {&before, CUDLA_NVSCISYNC_FENCE}, signal = {&after, CUDLA_NVSCISYNC_FENCE};
    cudlaWaitEvents waits = {.preFences = &wait_for, .numEvents = 1};
    cudlaSignalEvents signals = {.devPtrs = &done.dla, .eofFences = &signal, .numEvents = 1};
    cudlaTask task = {.moduleHandle = module, .inputTensor = (const uint64_t **)pointers,
                      .numInputTensors = inputs, .outputTensor = pointers + inputs,
                      .numOutputTensors = all - inputs, .waitEvents = &waits, .signalEvents = &signals};
    TRY(cudlaSubmitTask(device, &task, 1, NULL, 0));
    TRY(NvSciSyncFenceWait(&after, context, 50000) != 0x200); /* it must not start before it is told to */
    for (uint32_t i = 0; i < inputs; i++) memcpy(memory[i].cpu, expected[i], memory[i].size);
    TRY(NvSciSyncObjSignal(start.object));
    TRY(NvSciSyncFenceWait(&after, context, -1));
    TRY(cudlaGetLastError(device));

    int different = 0;
    for (uint32_t i = 0; i < all; i++) {
        different += memcmp(memory[i].cpu, expected[i], memory[i].size) != 0;
        TRY(cudlaMemUnregister(device, memory[i].dla));
        NvSciBufObjFree(memory[i].object), free(expected[i]);
    }
    TRY(cudlaMemUnregister(device, start.dla) || cudlaMemUnregister(device, done.dla));
    NvSciSyncObjFree(start.object), NvSciSyncObjFree(done.object), NvSciSyncCpuWaitContextFree(context);
    NvSciBufModuleClose(buffers), NvSciSyncModuleClose(syncs);
    NvSciSyncFenceClear(&before), NvSciSyncFenceClear(&after);
    free(content);
    TRY(cudlaModuleUnload(module, 0) || cudlaDestroyDevice(device));
    return different;
}
