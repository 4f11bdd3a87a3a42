/* statistics MODULE.spv...
 * Compiles CubeCL's SPIR-V modules with the first Vulkan driver, as wgpu would, and prints the
 * driver's statistics: a line of tab-separated `name=value` for each. Nothing is run. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#include "spirv.h"

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define LOAD(name) PFN_##name name = (PFN_##name)vkGetDeviceProcAddr(device, #name)
#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "statistics: failed: %s\n", #condition), exit(1)
#define TRY(call) REQUIRE(call == VK_SUCCESS)

static VkPhysicalDevice first_gpu(void) {
    VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application};
    VkInstance instance;
    TRY(vkCreateInstance(&info, NULL, &instance));
    VkPhysicalDevice gpu = NULL;
    vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &gpu);
    REQUIRE(gpu);
    return gpu;
}

/* With every feature that it has. */
static VkDevice open_device(VkPhysicalDevice gpu) {
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR reports = {
        TYPE(PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR)};
    VkPhysicalDeviceVulkan13Features v13 = {TYPE(PHYSICAL_DEVICE_VULKAN_1_3_FEATURES), &reports};
    VkPhysicalDeviceVulkan12Features v12 = {TYPE(PHYSICAL_DEVICE_VULKAN_1_2_FEATURES), &v13};
    VkPhysicalDeviceVulkan11Features v11 = {TYPE(PHYSICAL_DEVICE_VULKAN_1_1_FEATURES), &v12};
    VkPhysicalDeviceFeatures2 features = {TYPE(PHYSICAL_DEVICE_FEATURES_2), &v11};
    vkGetPhysicalDeviceFeatures2(gpu, &features);
    const char *extension = "VK_KHR_pipeline_executable_properties";
    VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueCount = 1, .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo info = {
        TYPE(DEVICE_CREATE_INFO), &features, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
        .enabledExtensionCount = 1, .ppEnabledExtensionNames = &extension};
    VkDevice device;
    TRY(vkCreateDevice(gpu, &info, NULL, &device));
    return device;
}

/* CubeCL passes addresses as push constants, or in one uniform buffer if they are too many. */
static VkPipelineLayout create_layout(VkDevice device, uint32_t push_bytes) {
    VkDescriptorSetLayoutBinding uniform = {0, VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    VkDescriptorSetLayoutCreateInfo set_info = {
        TYPE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO), .bindingCount = 1, .pBindings = &uniform};
    VkDescriptorSetLayout set;
    TRY(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set));
    VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, push_bytes};
    VkPipelineLayoutCreateInfo info = {
        TYPE(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1, .pSetLayouts = &set,
        .pushConstantRangeCount = 1, .pPushConstantRanges = &range};
    VkPipelineLayout layout;
    TRY(vkCreatePipelineLayout(device, &info, NULL, &layout));
    return layout;
}

static VkPipeline compile(VkDevice device, VkPipelineLayout layout, const char *path) {
    static uint32_t code[1 << 22];
    FILE *file = fopen(path, "rb");
    REQUIRE(file);
    size_t size = fread(code, 1, sizeof code, file);
    fclose(file);
    VkShaderModuleCreateInfo module_info = {TYPE(SHADER_MODULE_CREATE_INFO), .codeSize = size, .pCode = code};
    VkShaderModule module;
    TRY(vkCreateShaderModule(device, &module_info, NULL, &module));
    VkComputePipelineCreateInfo info = {
        TYPE(COMPUTE_PIPELINE_CREATE_INFO), .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR, .layout = layout,
        .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO),
                  .flags = VK_PIPELINE_SHADER_STAGE_CREATE_ALLOW_VARYING_SUBGROUP_SIZE_BIT,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = entry_name(code)}};
    VkPipeline pipeline;
    TRY(vkCreateComputePipelines(device, NULL, 1, &info, NULL, &pipeline));
    return pipeline;
}

static void report(VkDevice device, VkPipeline pipeline, const char *name) {
    LOAD(vkGetPipelineExecutablePropertiesKHR);
    LOAD(vkGetPipelineExecutableStatisticsKHR);
    VkPipelineInfoKHR whole = {TYPE(PIPELINE_INFO_KHR), .pipeline = pipeline};
    VkPipelineExecutablePropertiesKHR executable = {TYPE(PIPELINE_EXECUTABLE_PROPERTIES_KHR)};
    vkGetPipelineExecutablePropertiesKHR(device, &whole, &(uint32_t){1}, &executable);

    VkPipelineExecutableInfoKHR first = {TYPE(PIPELINE_EXECUTABLE_INFO_KHR), .pipeline = pipeline};
    VkPipelineExecutableStatisticKHR figures[64];
    uint32_t count = sizeof figures / sizeof *figures;
    for (uint32_t i = 0; i < count; i++)
        figures[i] = (VkPipelineExecutableStatisticKHR){TYPE(PIPELINE_EXECUTABLE_STATISTIC_KHR)};
    TRY(vkGetPipelineExecutableStatisticsKHR(device, &first, &count, figures));

    printf("%s\tSubgroup=%u", name, executable.subgroupSize);
    for (uint32_t i = 0; i < count; i++) printf("\t%s=%lu", figures[i].name, figures[i].value.u64);
    puts("");
    fflush(stdout);
}

int main(int count, char **paths) {
    VkPhysicalDevice gpu = first_gpu();
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(gpu, &properties);
    fprintf(stderr, "%s\n", properties.deviceName);

    VkDevice device = open_device(gpu);
    VkPipelineLayout layout = create_layout(device, properties.limits.maxPushConstantsSize);
    for (int i = 1; i < count; i++) {
        const char *slash = strrchr(paths[i], '/');
        report(device, compile(device, layout, paths[i]), slash ? slash + 1 : paths[i]);
    }
}
