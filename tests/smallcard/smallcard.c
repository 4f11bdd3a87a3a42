/* A Vulkan layer that makes lavapipe look like small discrete cards, one for each copy of the driver.
 * `smallcard.py` beside this file builds it and sets its SMALLCARD_* variables. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#include <vulkan/vk_layer.h>

#define CLAIMED_WHEN_HIDING (24ull << 30)
#define MAX_PROCESSES 256
#define MAX_CARDS 8

enum { DEVICE_HEAP, HOST_HEAP, HEAP_COUNT };
enum { DEVICE_TYPE, UPLOAD_TYPE, READBACK_TYPE, TYPE_COUNT };
enum { LAVAPIPE_TYPE = 0 }; /* Lavapipe's only memory type, which backs all three of ours. */
enum { HOST_TYPE_BITS = 1 << UPLOAD_TYPE | 1 << READBACK_TYPE };
enum { ALL_TYPE_BITS = 1 << DEVICE_TYPE | HOST_TYPE_BITS };

/* ---- The ledger: one mapped file for each card, shared by all of the command's processes ----
 * A process owns `held[i]` while it has a lock on the file's byte i. The kernel drops
 * that lock however the process ends, and its memory then stops counting. */

typedef struct {
    uint64_t peak, refused; /* The script reads these two. */
    uint64_t asked;         /* Requests for device memory so far. */
    atomic_bool triggered;
    uint64_t held[MAX_PROCESSES][HEAP_COUNT];
} Ledger;

enum { WHOLE_LEDGER_BYTE = MAX_PROCESSES };

typedef struct {
    uint64_t limit, shrunk_limit, trigger_ns, refuse_nth;
    const char *trigger_file;
    bool lose_device, hide_budget, skip_kernels;
    Ledger *ledger;
    int ledger_file, own_slot;
    pid_t slot_owner; /* Differs from getpid() until a slot is claimed, and after a fork. */
    pthread_mutex_t ledger_mutex;
} Card;

static Card cards[MAX_CARDS];
static int card_count;

static _Noreturn void die(const char *what) {
    fprintf(stderr, "smallcard: %s: %s\n", what, strerror(errno));
    abort();
}

/* SMALLCARD_<number>_<name>, which only a card that is not there may lack. */
static const char *setting(int number, const char *name) {
    char variable[64];
    snprintf(variable, sizeof variable, "SMALLCARD_%d_%s", number, name);
    return getenv(variable);
}

static uint64_t number_setting(int number, const char *name) {
    return strtoull(setting(number, name), NULL, 10);
}

static void open_card(int number) {
    Card *card = &cards[number];
    card->limit = number_setting(number, "LIMIT");
    card->shrunk_limit = number_setting(number, "SHRUNK_LIMIT");
    card->trigger_ns = number_setting(number, "TRIGGER_NS");
    card->refuse_nth = number_setting(number, "REFUSE_NTH");
    card->trigger_file = strdup(setting(number, "TRIGGER_FILE"));
    card->lose_device = number_setting(number, "LOSE_DEVICE");
    card->hide_budget = number_setting(number, "HIDE_BUDGET");
    card->skip_kernels = number_setting(number, "SKIP_KERNELS");
    pthread_mutex_init(&card->ledger_mutex, NULL);
    int file = card->ledger_file = open(setting(number, "LEDGER"), O_RDWR | O_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof(Ledger))) die("cannot open the ledger");
    card->ledger = mmap(NULL, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (card->ledger == MAP_FAILED) die("cannot map the ledger");
}

static void open_cards(void) {
    while (card_count < MAX_CARDS && setting(card_count, "LEDGER")) open_card(card_count++);
    if (!card_count) errno = EINVAL, die("SMALLCARD_0_LEDGER");
}

static bool lock_byte(Card *card, int command, short type, int byte) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return TEMP_FAILURE_RETRY(fcntl(card->ledger_file, command, &lock)) == 0;
}

static bool has_live_owner(Card *card, int slot) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
    return fcntl(card->ledger_file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* Returns what this process holds in each heap. */
static uint64_t *lock_ledger(Card *card) {
    pthread_mutex_lock(&card->ledger_mutex);
    if (!lock_byte(card, F_SETLKW, F_WRLCK, WHOLE_LEDGER_BYTE)) die("cannot lock the ledger");
    if (card->slot_owner != getpid()) {
        for (card->own_slot = 0; !lock_byte(card, F_SETLK, F_WRLCK, card->own_slot);)
            if (++card->own_slot == MAX_PROCESSES) die("too many processes");
        memset(card->ledger->held[card->own_slot], 0, sizeof card->ledger->held[card->own_slot]);
        card->slot_owner = getpid();
    }
    return card->ledger->held[card->own_slot];
}

static void unlock_ledger(Card *card) {
    lock_byte(card, F_SETLK, F_UNLCK, WHOLE_LEDGER_BYTE);
    pthread_mutex_unlock(&card->ledger_mutex);
}

static uint64_t held_by_others(Card *card) {
    uint64_t total = 0;
    for (int slot = 0; slot < MAX_PROCESSES; slot++)
        if (slot != card->own_slot && card->ledger->held[slot][DEVICE_HEAP] &&
            has_live_owner(card, slot))
            total += card->ledger->held[slot][DEVICE_HEAP];
    return total;
}

static bool triggered(Card *card) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if ((card->trigger_ns && now.tv_sec * 1000000000ull + now.tv_nsec >= card->trigger_ns) ||
        (*card->trigger_file && access(card->trigger_file, F_OK) == 0))
        card->ledger->triggered = true;
    return card->ledger->triggered;
}

/* The most that this process may hold on the card, given what the others hold. */
static uint64_t budget_beside(Card *card, uint64_t others) {
    bool given_back = *card->trigger_file && access(card->trigger_file, F_OK) != 0;
    uint64_t limit = triggered(card) && !given_back ? card->shrunk_limit : card->limit;
    return limit > others ? limit - others : 0;
}

/* ---- What the layer knows about each instance and device ---- */

#define INSTANCE_HOOKS(X)                                                                      \
    X(DestroyInstance) X(CreateDevice) X(EnumerateDeviceExtensionProperties)                   \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2)                             \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceMemoryProperties2)

#define DEVICE_HOOKS(X)                                                                        \
    X(DestroyDevice) X(AllocateMemory) X(FreeMemory) X(MapMemory)                              \
    X(GetBufferMemoryRequirements) X(GetBufferMemoryRequirements2)                             \
    X(GetImageMemoryRequirements) X(GetImageMemoryRequirements2)                               \
    X(GetDeviceBufferMemoryRequirements) X(GetDeviceImageMemoryRequirements)                   \
    X(GetMemoryHostPointerPropertiesEXT) X(CmdDispatch) X(CmdDispatchIndirect)                 \
    X(QueueSubmit) X(QueueSubmit2) X(QueueWaitIdle) X(DeviceWaitIdle) X(WaitForFences)         \
    X(GetFenceStatus) X(WaitSemaphores) X(GetSemaphoreCounterValue) X(GetQueryPoolResults)

#define DECLARE(name) PFN_vk##name name;
#define LOAD(name)                                                                             \
    self->name = (PFN_vk##name)self->lookup(*handle, "vk" #name);                              \
    if (!self->name) self->name = (PFN_vk##name)self->lookup(*handle, "vk" #name "KHR");

/* An instance shares its key with its physical devices, and a device with its queues. */
typedef struct Entry {
    struct Entry *next;
    void *key;
} Entry;

typedef struct Allocation {
    struct Allocation *next;
    VkDeviceMemory memory;
    VkDeviceSize size;
    int heap;
} Allocation;

typedef struct {
    Entry entry;
    PFN_vkGetInstanceProcAddr lookup;
    INSTANCE_HOOKS(DECLARE)
    DECLARE(EnumeratePhysicalDevices)
    VkInstance handle;
} Instance;

typedef struct {
    Entry entry;
    PFN_vkGetDeviceProcAddr lookup;
    DEVICE_HOOKS(DECLARE)
    VkDevice handle;
    Card *card;
    Allocation *allocations; /* Guarded by the ledger's lock. */
    pthread_mutex_t queue_mutex;
    bool lost_at_trigger, drained;
} Device;

static Entry *entries;
static pthread_mutex_t entries_mutex = PTHREAD_MUTEX_INITIALIZER;

static void *zeroed(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) die("cannot allocate");
    return memory;
}

static void remember(Entry *entry, void *handle) {
    pthread_mutex_lock(&entries_mutex);
    *entry = (Entry){entries, *(void **)handle};
    entries = entry;
    pthread_mutex_unlock(&entries_mutex);
}

static void *find_entry(void *handle, bool forget) {
    pthread_mutex_lock(&entries_mutex);
    Entry **link = &entries;
    while ((*link)->key != *(void **)handle) link = &(*link)->next;
    Entry *entry = *link;
    if (forget) *link = entry->next;
    pthread_mutex_unlock(&entries_mutex);
    return entry;
}

static Instance *instance_of(void *handle) { return find_entry(handle, false); }
static Device *device_of(void *handle) { return find_entry(handle, false); }

/* The cards are in the order in which the loader lists the driver's copies. */
static Card *card_of(VkPhysicalDevice gpu) {
    Instance *instance = instance_of(gpu);
    VkPhysicalDevice all[MAX_CARDS];
    uint32_t count = MAX_CARDS, place = 0;
    if (card_count == 1) return cards;
    instance->EnumeratePhysicalDevices(instance->handle, &count, all);
    while (place < count && all[place] != gpu) place++;
    if (place == count) errno = ENODEV, die("the loader does not list a card");
    return &cards[place % card_count];
}

static void *find_in_chain(const void *head, VkStructureType type) {
    VkBaseOutStructure *item = ((const VkBaseOutStructure *)head)->pNext;
    while (item && item->sType != type) item = item->pNext;
    return item;
}

/* ---- How the card describes itself ---- */

static void GetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *out) {
    instance_of(gpu)->GetPhysicalDeviceProperties(gpu, out);
    out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    out->deviceID = 0x5CAD; /* Keeps cached kernels apart from plain lavapipe's. */
    strcpy(out->deviceName, "Small Card");
}

/* The driver's ID stays, because wgpu works around lavapipe's quirks by it. */
static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
    instance_of(gpu)->GetPhysicalDeviceProperties2(gpu, out);
    GetPhysicalDeviceProperties(gpu, &out->properties);
    VkPhysicalDeviceDriverProperties *driver =
        find_in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES);
    VkPhysicalDeviceVulkan12Properties *core =
        find_in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
    if (driver) strcpy(driver->driverName, "smallcard");
    if (core) strcpy(core->driverName, "smallcard");
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice gpu,
                                              VkPhysicalDeviceMemoryProperties *out) {
    Card *card = card_of(gpu);
    const VkMemoryPropertyFlags mappable =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    *out = (VkPhysicalDeviceMemoryProperties){
        .memoryTypeCount = TYPE_COUNT,
        .memoryTypes[DEVICE_TYPE] = {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, DEVICE_HEAP},
        .memoryTypes[UPLOAD_TYPE] = {mappable, HOST_HEAP},
        .memoryTypes[READBACK_TYPE] = {mappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, HOST_HEAP},
        .memoryHeapCount = HEAP_COUNT,
        .memoryHeaps[DEVICE_HEAP] = {card->hide_budget ? CLAIMED_WHEN_HIDING : card->limit,
                                     VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
        .memoryHeaps[HOST_HEAP] = {(uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), 0},
    };
}

/* As Vulkan defines them: usage is this process's, and other processes lower the budget. */
static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice gpu,
                                               VkPhysicalDeviceMemoryProperties2 *out) {
    GetPhysicalDeviceMemoryProperties(gpu, &out->memoryProperties);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *report =
        find_in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
    if (!report) return;
    Card *card = card_of(gpu);
    uint64_t *held = lock_ledger(card);
    uint64_t budget = budget_beside(card, held_by_others(card));
    if (card->hide_budget) budget = CLAIMED_WHEN_HIDING;
    *report = (VkPhysicalDeviceMemoryBudgetPropertiesEXT){
        .sType = report->sType,
        .pNext = report->pNext,
        .heapBudget[DEVICE_HEAP] = budget ? budget : 1, /* Vulkan forbids a budget of zero. */
        .heapUsage[DEVICE_HEAP] = card->hide_budget ? 0 : held[DEVICE_HEAP],
        .heapBudget[HOST_HEAP] = out->memoryProperties.memoryHeaps[HOST_HEAP].size,
        .heapUsage[HOST_HEAP] = held[HOST_HEAP],
    };
    unlock_ledger(card);
}

/* Adds VK_EXT_memory_budget, which older lavapipes lack. The loader keeps it from them. */
static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice gpu, const char *layer,
                                                   uint32_t *count, VkExtensionProperties *out) {
    PFN_vkEnumerateDeviceExtensionProperties next =
        instance_of(gpu)->EnumerateDeviceExtensionProperties;
    if (layer && *layer) return next(gpu, layer, count, out);
    const VkExtensionProperties budget = {VK_EXT_MEMORY_BUDGET_EXTENSION_NAME, 1};
    uint32_t total = 0, place = 0;
    next(gpu, NULL, &total, NULL);
    VkExtensionProperties all[total + 1];
    next(gpu, NULL, &total, all);
    while (place < total && strcmp(all[place].extensionName, budget.extensionName)) place++;
    if (place == total) all[total++] = budget;
    if (!out || *count > total) *count = total;
    if (out) memcpy(out, all, *count * sizeof *out);
    return *count < total ? VK_INCOMPLETE : VK_SUCCESS;
}

/* ---- Memory ---- */

#define REQUIREMENTS_HOOK(name, Subject, Out, bits)                                            \
    static void name(VkDevice handle, Subject subject, Out *out) {                             \
        device_of(handle)->name(handle, subject, out);                                         \
        out->bits = out->bits & 1 << LAVAPIPE_TYPE ? ALL_TYPE_BITS : 0;                        \
    }
#define REQUIREMENTS(name, Handle)                                                             \
    REQUIREMENTS_HOOK(name, Handle, VkMemoryRequirements, memoryTypeBits)
#define REQUIREMENTS2(name, Info)                                                              \
    REQUIREMENTS_HOOK(name, const Info *, VkMemoryRequirements2, memoryRequirements.memoryTypeBits)

REQUIREMENTS(GetBufferMemoryRequirements, VkBuffer)
REQUIREMENTS(GetImageMemoryRequirements, VkImage)
REQUIREMENTS2(GetBufferMemoryRequirements2, VkBufferMemoryRequirementsInfo2)
REQUIREMENTS2(GetImageMemoryRequirements2, VkImageMemoryRequirementsInfo2)
REQUIREMENTS2(GetDeviceBufferMemoryRequirements, VkDeviceBufferMemoryRequirements)
REQUIREMENTS2(GetDeviceImageMemoryRequirements, VkDeviceImageMemoryRequirements)

static VkResult GetMemoryHostPointerPropertiesEXT(VkDevice handle,
                                                  VkExternalMemoryHandleTypeFlagBits type,
                                                  const void *pointer,
                                                  VkMemoryHostPointerPropertiesEXT *out) {
    out->memoryTypeBits = 0;
    VkResult result =
        device_of(handle)->GetMemoryHostPointerPropertiesEXT(handle, type, pointer, out);
    if (out->memoryTypeBits) out->memoryTypeBits = HOST_TYPE_BITS;
    return result;
}

static VkResult AllocateMemory(VkDevice handle, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *callbacks, VkDeviceMemory *memory) {
    Device *device = device_of(handle);
    Card *card = device->card;
    int heap = info->memoryTypeIndex == DEVICE_TYPE ? DEVICE_HEAP : HOST_HEAP;
    VkDeviceSize size = info->allocationSize;
    VkMemoryAllocateInfo real = *info;
    real.memoryTypeIndex = LAVAPIPE_TYPE;

    Ledger *ledger = card->ledger;
    uint64_t *held = lock_ledger(card), others = held_by_others(card);
    uint64_t budget = budget_beside(card, others);
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    bool fits = size <= budget && held[heap] <= budget - size;
    if (heap == DEVICE_HEAP && (++ledger->asked == card->refuse_nth || !fits)) ledger->refused++;
    else result = device->AllocateMemory(handle, &real, callbacks, memory);
    if (result == VK_SUCCESS) {
        Allocation *allocation = zeroed(sizeof *allocation);
        *allocation = (Allocation){device->allocations, *memory, size, heap};
        device->allocations = allocation;
        held[heap] += size;
        if (others + held[DEVICE_HEAP] > ledger->peak) ledger->peak = others + held[DEVICE_HEAP];
    }
    unlock_ledger(card);
    return result;
}

static Allocation **link_to(Device *device, VkDeviceMemory memory) {
    Allocation **link = &device->allocations;
    while (*link && (*link)->memory != memory) link = &(*link)->next;
    return link;
}

static void release(Device *device, VkDeviceMemory memory) {
    Card *card = device->card;
    uint64_t *held = lock_ledger(card);
    Allocation **link = link_to(device, memory), *allocation = *link;
    if (allocation) {
        held[allocation->heap] -= allocation->size;
        *link = allocation->next;
        free(allocation);
    }
    unlock_ledger(card);
}

static void FreeMemory(VkDevice handle, VkDeviceMemory memory,
                       const VkAllocationCallbacks *callbacks) {
    Device *device = device_of(handle);
    release(device, memory);
    device->FreeMemory(handle, memory, callbacks);
}

static VkResult MapMemory(VkDevice handle, VkDeviceMemory memory, VkDeviceSize offset,
                          VkDeviceSize size, VkMemoryMapFlags flags, void **out) {
    Device *device = device_of(handle);
    Card *card = device->card;
    lock_ledger(card);
    Allocation *allocation = *link_to(device, memory);
    bool mappable = allocation && allocation->heap == HOST_HEAP;
    unlock_ledger(card);
    if (!mappable) return VK_ERROR_MEMORY_MAP_FAILED;
    return device->MapMemory(handle, memory, offset, size, flags, out);
}

/* ---- Skipping kernels ---- */

static void CmdDispatch(VkCommandBuffer handle, uint32_t x, uint32_t y, uint32_t z) {
    Device *device = device_of(handle);
    if (!device->card->skip_kernels) device->CmdDispatch(handle, x, y, z);
}

static void CmdDispatchIndirect(VkCommandBuffer handle, VkBuffer buffer, VkDeviceSize offset) {
    Device *device = device_of(handle);
    if (!device->card->skip_kernels) device->CmdDispatchIndirect(handle, buffer, offset);
}

/* ---- Losing the device ---- */

/* Lets lavapipe finish first: a program that hears of the loss frees what that work uses. */
static bool is_lost(Device *device) {
    if (!device->lost_at_trigger || !triggered(device->card)) return false;
    pthread_mutex_lock(&device->queue_mutex);
    if (!device->drained) device->DeviceWaitIdle(device->handle);
    device->drained = true;
    pthread_mutex_unlock(&device->queue_mutex);
    return true;
}

/* A call that uses the queue holds its mutex, so that it never races with that draining. */
#define LOSABLE(name, uses_queue, parameters, ...)                                             \
    static VkResult name parameters {                                                          \
        Device *device = device_of(handle);                                                    \
        VkResult result = VK_ERROR_DEVICE_LOST;                                                \
        if (uses_queue) pthread_mutex_lock(&device->queue_mutex);                              \
        if (!device->lost_at_trigger || !triggered(device->card))                              \
            result = device->name(__VA_ARGS__);                                                \
        if (uses_queue) pthread_mutex_unlock(&device->queue_mutex);                            \
        return is_lost(device) ? VK_ERROR_DEVICE_LOST : result;                                \
    }

LOSABLE(QueueSubmit, true,
        (VkQueue handle, uint32_t count, const VkSubmitInfo *work, VkFence fence),
        handle, count, work, fence)
LOSABLE(QueueSubmit2, true,
        (VkQueue handle, uint32_t count, const VkSubmitInfo2 *work, VkFence fence),
        handle, count, work, fence)
LOSABLE(QueueWaitIdle, true, (VkQueue handle), handle)
LOSABLE(DeviceWaitIdle, true, (VkDevice handle), handle)
LOSABLE(WaitForFences, false,
        (VkDevice handle, uint32_t count, const VkFence *fences, VkBool32 all, uint64_t timeout),
        handle, count, fences, all, timeout)
LOSABLE(GetFenceStatus, false, (VkDevice handle, VkFence fence), handle, fence)
LOSABLE(WaitSemaphores, false, (VkDevice handle, const VkSemaphoreWaitInfo *info, uint64_t timeout),
        handle, info, timeout)
LOSABLE(GetSemaphoreCounterValue, false, (VkDevice handle, VkSemaphore semaphore, uint64_t *value),
        handle, semaphore, value)
LOSABLE(GetQueryPoolResults, false,
        (VkDevice handle, VkQueryPool pool, uint32_t first, uint32_t count, size_t size, void *out,
         VkDeviceSize stride, VkQueryResultFlags flags),
        handle, pool, first, count, size, out, stride, flags)

/* ---- The loader's protocol ---- */

static VkResult CreateInstance(const VkInstanceCreateInfo *info,
                               const VkAllocationCallbacks *callbacks, VkInstance *handle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_cards);
    VkLayerInstanceCreateInfo *link = (void *)info;
    do link = find_in_chain(link, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
    while (link->function != VK_LAYER_LINK_INFO);
    PFN_vkGetInstanceProcAddr lookup = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)lookup(NULL, "vkCreateInstance");
    VkResult result = create(info, callbacks, handle);
    if (result != VK_SUCCESS) return result;

    Instance *self = zeroed(sizeof *self);
    self->lookup = lookup;
    INSTANCE_HOOKS(LOAD)
    LOAD(EnumeratePhysicalDevices)
    self->handle = *handle;
    remember(&self->entry, *handle);
    return VK_SUCCESS;
}

static void DestroyInstance(VkInstance handle, const VkAllocationCallbacks *callbacks) {
    Instance *self = find_entry(handle, true);
    self->DestroyInstance(handle, callbacks);
    free(self);
}

static VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *callbacks, VkDevice *handle) {
    VkLayerDeviceCreateInfo *link = (void *)info;
    do link = find_in_chain(link, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
    while (link->function != VK_LAYER_LINK_INFO);
    PFN_vkGetDeviceProcAddr lookup = link->u.pLayerInfo->pfnNextGetDeviceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = instance_of(gpu)->CreateDevice(gpu, info, callbacks, handle);
    if (result != VK_SUCCESS) return result;

    Device *self = zeroed(sizeof *self);
    self->lookup = lookup;
    DEVICE_HOOKS(LOAD)
    self->handle = *handle;
    self->card = card_of(gpu);
    self->lost_at_trigger = self->card->lose_device && !triggered(self->card);
    pthread_mutex_init(&self->queue_mutex, NULL);
    remember(&self->entry, *handle);
    return VK_SUCCESS;
}

static void DestroyDevice(VkDevice handle, const VkAllocationCallbacks *callbacks) {
    Device *self = find_entry(handle, true);
    while (self->allocations) release(self, self->allocations->memory);
    self->DestroyDevice(handle, callbacks);
    free(self);
}

/* Whether `wanted` is `name`, or its alias from before it joined the core. */
static bool names(const char *wanted, const char *name) {
    size_t length = strlen(name);
    return !strncmp(wanted, name, length) && (!wanted[length] || !strcmp(wanted + length, "KHR"));
}

#define OFFER(name) if (names(wanted, "vk" #name)) return (PFN_vkVoidFunction)name;

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice handle, const char *wanted) {
    OFFER(GetDeviceProcAddr)
    PFN_vkVoidFunction next = device_of(handle)->lookup(handle, wanted);
    if (next) { DEVICE_HOOKS(OFFER) }
    return next;
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance handle, const char *wanted) {
    OFFER(GetInstanceProcAddr) OFFER(GetDeviceProcAddr) OFFER(CreateInstance)
    INSTANCE_HOOKS(OFFER)
    return handle ? instance_of(handle)->lookup(handle, wanted) : NULL;
}

VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *interface) {
    interface->loaderLayerInterfaceVersion = 2;
    interface->pfnGetInstanceProcAddr = GetInstanceProcAddr;
    interface->pfnGetDeviceProcAddr = GetDeviceProcAddr;
    interface->pfnGetPhysicalDeviceProcAddr = NULL;
    return VK_SUCCESS;
}
