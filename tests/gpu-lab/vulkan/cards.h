/* The cards that harvest.c can claim to be, and how a driver would describe them. */
#pragma once
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <vulkan/vulkan.h>

/* Debian 12's headers are older than VK_KHR_cooperative_matrix and VK_KHR_shader_bfloat16. */
#define BF16_EXTENSION "VK_KHR_shader_bfloat16"
enum { SHAPE_STRUCTURE = 1000506001, BF16_STRUCTURE = 1000141000 };
enum { F16 = 0, F32 = 1, BF16 = 1000141000 };
enum { SUBGROUP_SCOPE = 3 };

typedef struct { /* VkCooperativeMatrixPropertiesKHR */
    VkStructureType type;
    void *next;
    uint32_t m, n, k, a, b, c, result, saturates, scope;
} Shape;

typedef struct { /* VkPhysicalDeviceShaderBfloat16FeaturesKHR */
    VkStructureType type;
    void *next;
    VkBool32 has_type, has_dot_product, has_matrices;
} Bf16Features;

enum { MOST_SIDES = 3, MOST_SHAPES = 2 * MOST_SIDES };

typedef struct {
    const char *name;
    uint32_t vendor;
    VkDriverId driver;
    uint32_t narrowest, widest; /* Its subgroups. */
    uint32_t shared_bytes;
    bool has_bf16;
    uint32_t sides[MOST_SIDES][3]; /* M, N and K of each cooperative matrix. */
} Card;

static const Card CARDS[] = {
    {"nvidia", 0x10DE, VK_DRIVER_ID_NVIDIA_PROPRIETARY, 32, 32, 49152, true, {{16, 16, 16}, {16, 8, 16}, {16, 8, 8}}},
    {"rdna3", 0x1002, VK_DRIVER_ID_MESA_RADV, 32, 64, 65536, false, {{16, 16, 16}}},
    {"rdna2", 0x1002, VK_DRIVER_ID_MESA_RADV, 32, 64, 65536, false, {{0}}},
    {"xe2", 0x8086, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, 16, 32, 49152, true, {{8, 16, 16}}},
};

static const Card *card_named(const char *name) {
    for (size_t i = 0; name && i < sizeof CARDS / sizeof *CARDS; i++)
        if (!strcmp(CARDS[i].name, name)) return &CARDS[i];
    return NULL;
}

static uint32_t list_shapes(const Card *card, Shape out[MOST_SHAPES]) {
    uint32_t count = 0;
    for (int i = 0; i < MOST_SIDES && card->sides[i][0]; i++) {
        uint32_t m = card->sides[i][0], n = card->sides[i][1], k = card->sides[i][2];
        out[count++] = (Shape){SHAPE_STRUCTURE, NULL, m, n, k, F16, F16, F32, F32, false, SUBGROUP_SCOPE};
        if (card->has_bf16)
            out[count++] = (Shape){SHAPE_STRUCTURE, NULL, m, n, k, BF16, BF16, F32, F32, false, SUBGROUP_SCOPE};
    }
    return count;
}

static void describe(const Card *card, VkPhysicalDeviceProperties *out) {
    out->vendorID = card->vendor;
    out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    snprintf(out->deviceName, sizeof out->deviceName, "Stand-in for %s", card->name);
    out->limits.maxComputeSharedMemorySize = card->shared_bytes;
    out->limits.maxStorageBufferRange = INT32_MAX;
}

/* Each fact is both in an extension's structure and in that of the version which took it in. */
static void describe_further(const Card *card, VkBaseOutStructure *link) {
#define FOR(tag, Type) \
    for (Type *out = (Type *)link; out && out->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##tag; out = NULL)
#define WIDTHS out->minSubgroupSize = card->narrowest, out->maxSubgroupSize = card->widest
#define DRIVER out->driverID = card->driver, strcpy(out->driverName, "harvest"), strcpy(out->driverInfo, card->name)
    FOR(SUBGROUP_PROPERTIES, VkPhysicalDeviceSubgroupProperties) out->subgroupSize = card->widest;
    FOR(VULKAN_1_1_PROPERTIES, VkPhysicalDeviceVulkan11Properties) out->subgroupSize = card->widest;
    FOR(DRIVER_PROPERTIES, VkPhysicalDeviceDriverProperties) DRIVER;
    FOR(VULKAN_1_2_PROPERTIES, VkPhysicalDeviceVulkan12Properties) DRIVER;
    FOR(SUBGROUP_SIZE_CONTROL_PROPERTIES, VkPhysicalDeviceSubgroupSizeControlProperties) WIDTHS;
    FOR(VULKAN_1_3_PROPERTIES, VkPhysicalDeviceVulkan13Properties) WIDTHS;
#undef DRIVER
#undef WIDTHS
#undef FOR
}
