/* Stands in front of the real NVRTC, and keeps its PTX for every program and every build that asks
 * for the same kernel. It is preloaded under the name `libnvrtc.so`, and hands its work to the first
 * file of that name on the library path.
 *
 *   GPU_LAB_PTX    the folder for the PTX; none is kept if it is empty
 *   GPU_LAB_KEEP   the folder of `launches.tsv`, which is told how long each compilation took */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <limits.h>
#include <nvrtc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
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
static uint64_t mixed(uint64_t hash, const char *text, size_t length) {
    while (length--) hash = (hash ^ (unsigned char)*text++) * 0x100000001B3;
    return hash;
}

/* CubeCL ends a kernel's name with eight digits of a hash that differs from one program to the next. */
enum { SUFFIX = 8 };

/* Where the name of the kernel ends, in CubeCL's C++ or in PTX. */
static const char *end_of_name(const char *text, const char *before) {
    const char *found = strstr(text, before);
    found = found ? strchr(found + strlen(before), '(') : NULL;
    return found && found[-SUFFIX - 1] == '_' ? found : NULL;
}

static void copy_suffix(const char *source, char *ptx) {
    const char *ours = end_of_name(source, "__launch_bounds__("), *theirs = end_of_name(ptx, ".entry ");
    if (!ours || !theirs) return;
    char old[SUFFIX + 2] = {0};
    memcpy(old, theirs - SUFFIX - 1, SUFFIX + 1);
    for (char *at = ptx; (at = strstr(at, old)); at += SUFFIX) memcpy(at + 1, ours - SUFFIX, SUFFIX);
}

/* It leaves out that suffix, and counts variables such as `v937` in the order in which they appear, as
 * CubeCL numbers them by chance. The headers are the toolkit's, which has a folder to itself. */
static uint64_t key(const char *source, int count, const char *const *options) {
    enum { MOST_VARIABLES = 1 << 20 };
    const char *name_end = end_of_name(source, "__launch_bounds__(");
    uint32_t *places = calloc(MOST_VARIABLES, sizeof *places), seen = 0;
    uint64_t hash = 0xCBF29CE484222325;
    for (const char *at = source; *at; at++) {
        if (name_end && at == name_end - SUFFIX) at = name_end;
        hash = mixed(hash, at, 1);
        if (!name_end || at == source || *at != 'v' || !isdigit(at[1]) || isalnum(at[-1]) || at[-1] == '.') continue;
        char *end;
        unsigned long number = strtoul(at + 1, &end, 10);
        if (number >= MOST_VARIABLES) continue;
        if (!places[number]) places[number] = ++seen;
        hash = mixed(hash, (const char *)&places[number], sizeof *places);
        at = end - 1;
    }
    free(places);
    for (int i = 0; i < count; i++)
        if (!strstr(options[i], "--include-path=")) hash = mixed(hash, options[i], strlen(options[i]));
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

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void note_compilation(double taken) {
    const char *folder = getenv("GPU_LAB_KEEP");
    if (!folder || !*folder) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/launches.tsv", folder);
    FILE *log = fopen(path, "a");
    if (!log) return;
    fprintf(log, "compile\t%.3f\n", taken);
    fclose(log);
}

static nvrtcResult compile(nvrtcProgram program, int count, const char *const *options) {
    double start = seconds();
    nvrtcResult result = REAL(nvrtcCompileProgram)(program->real, count, options);
    size_t size;
    if (result || (result = REAL(nvrtcGetPTXSize)(program->real, &size))) return result;
    note_compilation(seconds() - start);
    program->ptx = malloc(size);
    return REAL(nvrtcGetPTX)(program->real, program->ptx);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    const char *folder = getenv("GPU_LAB_PTX");
    if (!folder || !*folder) return compile(program, count, options);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%016lx.ptx", folder, key(program->source, count, options));
    if ((program->ptx = read_text(path))) {
        copy_suffix(program->source, program->ptx);
        return NVRTC_SUCCESS;
    }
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
