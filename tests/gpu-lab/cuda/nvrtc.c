/* Stands in front of the real NVRTC, and keeps its PTX in the folder GPU_LAB_PTX, for every program
 * and every build that asks for the same source. It is preloaded under the name `libnvrtc.so`, and
 * hands its work to the first file of that name on the library path.
 *
 * It asks for PTX alone, and has the headers precompiled. Neither changes the PTX. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <nvrtc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct _nvrtcProgram {
    nvrtcProgram real;
    char *source, *ptx;
};

static void *real_library(void) {
    static void *library;
    const char *folders = getenv("LD_LIBRARY_PATH");
    while (!library && folders && *folders) {
        char path[PATH_MAX];
        int length = strcspn(folders, ":");
        snprintf(path, sizeof path, "%.*s/libnvrtc.so", length, folders);
        library = dlopen(path, RTLD_NOW | RTLD_DEEPBIND);
        folders += length + (folders[length] == ':');
    }
    if (!library) fputs("gpu-lab: there is no libnvrtc.so on the library path\n", stderr), abort();
    return library;
}

#define REAL(name) ((__typeof__(name) *)dlsym(real_library(), #name))

/* FNV-1a */
static uint64_t mixed(uint64_t hash, const char *text) {
    do hash = (hash ^ (unsigned char)*text) * 0x100000001B3;
    while (*text++);
    return hash;
}

static char *read_text(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) return NULL;
    char *text = NULL;
    ssize_t length = getdelim(&text, &(size_t){0}, '\0', file);
    fclose(file);
    if (length > 0) return text;
    free(text);
    return NULL;
}

/* Another process sees the whole file or none. */
static void write_text(const char *path, const char *text) {
    char draft[PATH_MAX + 16];
    snprintf(draft, sizeof draft, "%s.%d", path, gettid());
    FILE *file = fopen(draft, "w");
    if (!file) return;
    int is_whole = fputs(text, file) >= 0;
    if (fclose(file) || !is_whole || rename(draft, path)) unlink(draft);
}

static nvrtcResult compile(nvrtcProgram program, int count, const char *const *options) {
    const char *changed[count + 2];
    char arch[64], number[16], headers[PATH_MAX];
    for (int i = 0; i < count; i++) {
        changed[i] = options[i];
        if (sscanf(options[i], "--gpu-architecture=sm_%15s", number) != 1) continue;
        snprintf(arch, sizeof arch, "--gpu-architecture=compute_%s", number);
        changed[i] = arch;
    }
    snprintf(headers, sizeof headers, "--pch-dir=%s", getenv("GPU_LAB_PTX"));
    changed[count] = "--pch";
    changed[count + 1] = headers;
    nvrtcResult result = REAL(nvrtcCompileProgram)(program->real, count + 2, changed);
    size_t size;
    if (result || (result = REAL(nvrtcGetPTXSize)(program->real, &size))) return result;
    program->ptx = malloc(size);
    return REAL(nvrtcGetPTX)(program->real, program->ptx);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    /* The headers are the toolkit's, by whichever path, and each toolkit has a folder of its own. */
    uint64_t hash = mixed(0xCBF29CE484222325, program->source);
    for (int i = 0; i < count; i++)
        if (!strstr(options[i], "--include-path=")) hash = mixed(hash, options[i]);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%016lx.ptx", getenv("GPU_LAB_PTX"), hash);
    if ((program->ptx = read_text(path))) return NVRTC_SUCCESS;
    nvrtcResult result = compile(program, count, options);
    if (!result) write_text(path, program->ptx);
    return result;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *out, const char *source, const char *name, int count,
                               const char *const *headers, const char *const *header_names) {
    *out = calloc(1, sizeof **out);
    (*out)->source = strdup(source);
    return REAL(nvrtcCreateProgram)(&(*out)->real, source, name, count, headers, header_names);
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    nvrtcResult result = REAL(nvrtcDestroyProgram)(&(*program)->real);
    free((*program)->source);
    free((*program)->ptx);
    free(*program);
    *program = NULL;
    return result;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t *out) {
    *out = strlen(program->ptx) + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char *out) {
    strcpy(out, program->ptx);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *out) {
    return REAL(nvrtcGetProgramLogSize)(program->real, out);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *out) { return REAL(nvrtcGetProgramLog)(program->real, out); }
nvrtcResult nvrtcVersion(int *major, int *minor) { return REAL(nvrtcVersion)(major, minor); }
const char *nvrtcGetErrorString(nvrtcResult result) { return REAL(nvrtcGetErrorString)(result); }
