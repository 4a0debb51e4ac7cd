// A Vulkan driver that is Mesa's llvmpipe, but calls itself a discrete GPU.
// CubeCL gives plane operations to no adapter whose type is CPU, though llvmpipe has real subgroups.
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vulkan.h>

static PFN_vkGetPhysicalDeviceProperties get;
static PFN_vkGetPhysicalDeviceProperties2 get2;

static void *mesa(const char *name) { return dlsym(dlopen("libvulkan_lvp.so", RTLD_NOW), name); }

static void properties(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
    get(device, out);
    out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

static void properties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
    get2(device, out);
    out->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((VkResult(*)(uint32_t *))mesa(__func__))(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    PFN_vkVoidFunction found = ((PFN_vkGetInstanceProcAddr)mesa(__func__))(instance, name);
    if (found && !strcmp(name, "vkGetPhysicalDeviceProperties")) {
        get = (PFN_vkGetPhysicalDeviceProperties)found;
        return (PFN_vkVoidFunction)properties;
    }
    if (found && strstr(name, "vkGetPhysicalDeviceProperties2")) {
        get2 = (PFN_vkGetPhysicalDeviceProperties2)found;
        return (PFN_vkVoidFunction)properties2;
    }
    return found;
}
