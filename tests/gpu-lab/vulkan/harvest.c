/* A Vulkan layer that makes lavapipe pass for a discrete card, keeps the SPIR-V that a program then
 * writes for that card, and runs nothing. It serves one instance and one device at a time.
 *
 *   GPU_LAB_CARD   a name from cards.h
 *   GPU_LAB_KEEP   the folder for the modules, and for `commands.txt`, which has a letter for each
 *                  dispatch (d), barrier (b) and submission (S) */
#include <stdlib.h>
#include <vulkan/vk_layer.h>

#include "cards.h"
#include "spirv.h"

static const Card *card;
static const char *folder;
static FILE *commands;
static PFN_vkGetInstanceProcAddr next_of_instance;
static PFN_vkGetDeviceProcAddr next_of_device;

#define INSTANCE_HOOKS(X)                                                                        \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(EnumerateDeviceExtensionProperties)
#define DEVICE_HOOKS(X) \
    X(CreateShaderModule) X(CreateComputePipelines) X(CmdDispatch) X(CmdPipelineBarrier) X(QueueSubmit)
#define DECLARE(name) static PFN_vk##name real_##name;
INSTANCE_HOOKS(DECLARE) DEVICE_HOOKS(DECLARE)

/* ---- Describing the card ---- */

static void GetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *out) {
    real_GetPhysicalDeviceProperties(gpu, out);
    describe(card, out);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
    real_GetPhysicalDeviceProperties2(gpu, out);
    describe(card, &out->properties);
    for (VkBaseOutStructure *link = out->pNext; link; link = link->pNext) describe_further(card, link);
}

static void set_bf16(const void *chain, VkBool32 value) {
    for (Bf16Features *link = (void *)chain; link; link = link->next)
        if (link->type == (VkStructureType)BF16_STRUCTURE) link->has_type = link->has_matrices = value;
}

static void GetPhysicalDeviceFeatures2(VkPhysicalDevice gpu, VkPhysicalDeviceFeatures2 *out) {
    real_GetPhysicalDeviceFeatures2(gpu, out);
    set_bf16(out->pNext, card->has_bf16);
}

/* Answers one of Vulkan's requests for a list, or for its length. */
static VkResult give_list(const void *list, uint32_t length, size_t size, uint32_t *count, void *out) {
    if (!out || *count > length) *count = length;
    if (out) memcpy(out, list, *count * size);
    return *count < length ? VK_INCOMPLETE : VK_SUCCESS;
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice gpu, const char *layer, uint32_t *count,
                                                   VkExtensionProperties *out) {
    uint32_t length = 0;
    VkResult result = real_EnumerateDeviceExtensionProperties(gpu, layer, &length, NULL);
    if (result != VK_SUCCESS) return result;
    VkExtensionProperties all[length + 1];
    real_EnumerateDeviceExtensionProperties(gpu, layer, &length, all);
    if (card->has_bf16 && !layer) all[length++] = (VkExtensionProperties){BF16_EXTENSION, 1};
    return give_list(all, length, sizeof *all, count, out);
}

static VkResult GetPhysicalDeviceCooperativeMatrixProperties(VkPhysicalDevice gpu, uint32_t *count, Shape *out) {
    Shape all[MOST_SHAPES];
    return give_list(all, list_shapes(card, all), sizeof *all, count, out);
}

/* ---- Keeping the modules and the commands ---- */

/* `void main() {}` as a compute shader, which takes the place of every module. */
static const uint32_t EMPTY[] = {
    0x07230203, 0x10000, 0, 5, 0, 0x20011, 1, 0x3000E, 0, 1, 0x5000F, 5, 1, 0x6E69616D, 0, 0x60010, 1, 17,
    1, 1, 1, 0x20013, 2, 0x30021, 3, 2, 0x50036, 2, 1, 0, 3, 0x200F8, 4, 0x100FD, 0x10038};

static VkResult CreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo *info,
                                   const VkAllocationCallbacks *callbacks, VkShaderModule *out) {
    uint32_t hash = 0;
    for (size_t i = 0; i < info->codeSize / 4; i++) hash = hash * 31 + info->pCode[i];
    char path[4096];
    snprintf(path, sizeof path, "%s/%.150s-%08x.spv", folder, entry_name(info->pCode), hash);
    FILE *file = fopen(path, "wb");
    if (!file) return VK_ERROR_UNKNOWN;
    fwrite(info->pCode, 1, info->codeSize, file);
    fclose(file);
    VkShaderModuleCreateInfo empty = {.sType = info->sType, .codeSize = sizeof EMPTY, .pCode = EMPTY};
    return real_CreateShaderModule(device, &empty, callbacks, out);
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos,
                                       const VkAllocationCallbacks *callbacks, VkPipeline *out) {
    VkComputePipelineCreateInfo renamed[count];
    for (uint32_t i = 0; i < count; i++) renamed[i] = infos[i], renamed[i].stage.pName = "main";
    return real_CreateComputePipelines(device, cache, count, renamed, callbacks, out);
}

static void CmdDispatch(VkCommandBuffer buffer, uint32_t x, uint32_t y, uint32_t z) { fputc('d', commands); }

static void CmdPipelineBarrier(VkCommandBuffer buffer, VkPipelineStageFlags from, VkPipelineStageFlags to,
                               VkDependencyFlags flags, uint32_t a, const VkMemoryBarrier *memory, uint32_t b,
                               const VkBufferMemoryBarrier *buffers, uint32_t c, const VkImageMemoryBarrier *images) {
    fputc('b', commands);
    real_CmdPipelineBarrier(buffer, from, to, flags, a, memory, b, buffers, c, images);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *work, VkFence fence) {
    fputs("S\n", commands);
    fflush(commands);
    return real_QueueSubmit(queue, count, work, fence);
}

/* ---- The layer's place in the loader's chain ---- */

static void *link_in(const void *info, VkStructureType type) {
    VkLayerInstanceCreateInfo *link = (void *)info;
    do link = (void *)link->pNext;
    while (link->sType != type || link->function != VK_LAYER_LINK_INFO);
    return link;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *callbacks,
                               VkInstance *out) {
    card = card_named(getenv("GPU_LAB_CARD"));
    folder = getenv("GPU_LAB_KEEP");
    if (!card || !folder) return VK_ERROR_INITIALIZATION_FAILED;
    char path[4096];
    snprintf(path, sizeof path, "%s/commands.txt", folder);
    if (!commands && !(commands = fopen(path, "a"))) return VK_ERROR_INITIALIZATION_FAILED;

    VkLayerInstanceCreateInfo *link = link_in(info, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
    next_of_instance = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = ((PFN_vkCreateInstance)next_of_instance(NULL, "vkCreateInstance"))(info, callbacks, out);
#define LOAD(name) real_##name = (PFN_vk##name)next_of_instance(*out, "vk" #name);
    if (result == VK_SUCCESS) { INSTANCE_HOOKS(LOAD) }
#undef LOAD
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *callbacks, VkDevice *out) {
    VkLayerDeviceCreateInfo *link = link_in(info, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
    PFN_vkCreateDevice create = (void *)link->u.pLayerInfo->pfnNextGetInstanceProcAddr(NULL, "vkCreateDevice");
    next_of_device = link->u.pLayerInfo->pfnNextGetDeviceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    set_bf16(info->pNext, VK_FALSE); /* Lavapipe would refuse it. */
    VkResult result = create(gpu, info, callbacks, out);
    set_bf16(info->pNext, card->has_bf16);
#define LOAD(name) real_##name = (PFN_vk##name)next_of_device(*out, "vk" #name);
    if (result == VK_SUCCESS) { DEVICE_HOOKS(LOAD) }
    return result;
}

#define OFFER(name) \
    if (!strcmp(wanted, "vk" #name) || !strcmp(wanted, "vk" #name "KHR")) return (PFN_vkVoidFunction)name;

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *wanted) {
    OFFER(GetDeviceProcAddr) DEVICE_HOOKS(OFFER)
    return next_of_device(device, wanted);
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *wanted) {
    OFFER(GetInstanceProcAddr) OFFER(GetDeviceProcAddr) OFFER(CreateInstance) OFFER(CreateDevice)
    OFFER(GetPhysicalDeviceCooperativeMatrixProperties) INSTANCE_HOOKS(OFFER)
    return instance ? next_of_instance(instance, wanted) : NULL;
}

VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *interface) {
    interface->loaderLayerInterfaceVersion = 2;
    interface->pfnGetInstanceProcAddr = GetInstanceProcAddr;
    interface->pfnGetDeviceProcAddr = GetDeviceProcAddr;
    interface->pfnGetPhysicalDeviceProcAddr = GetInstanceProcAddr;
    return VK_SUCCESS;
}
