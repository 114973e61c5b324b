/* Simulated V4L2 devices, loaded with LD_PRELOAD. The directory $V4L2_SHIM_DIRECTORY replaces /dev.
 *
 *   videoN        "TYPE BUS CARD"; TYPE is a fourcc, META, LOOP (v4l2loopback) or DENY. Deleting it is an unplug.
 *   videoN.frame  the bytes of every captured frame, or for LOOP the bytes written.
 *   stall         while it exists, no device delivers a frame.
 *
 * A capture descriptor is a memfd, so FFmpeg's mmap and munmap are real and a stale pointer faults. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { WIDTH = 320, HEIGHT = 180, BUFFER_COUNT = 8, BUFFER_BYTES = 1 << 17, INTERVAL_US = 100000, MAX_FD = 1024 };
#define FAIL(code) return errno = (code), -1
#define IS_TYPE(name) (!strcmp(device->type, name))

static struct device {
    char type[5], bus[32], card[32];
    int node_fd, flags, frame_bytes, is_streaming, queued_mask;
    long next_frame_us;
} devices[MAX_FD];

static int open_shim_file(const char *name, const char *suffix, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("V4L2_SHIM_DIRECTORY"), name, suffix);
    return openat(AT_FDCWD, path, flags, 0600);
}

DIR *opendir(const char *path) {
    DIR *(*real_opendir)(const char *) = dlsym(RTLD_NEXT, "opendir");
    return real_opendir(strcmp(path, "/dev") ? path : getenv("V4L2_SHIM_DIRECTORY"));
}

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int mode = va_arg(arguments, int);
    va_end(arguments);
    if (strncmp(path, "/dev/video", 10)) return openat(AT_FDCWD, path, flags, mode);

    struct device opened = {.node_fd = open_shim_file(path + 5, "", O_RDONLY), .flags = flags}, *device = &opened;
    char description[128] = "", frame[BUFFER_BYTES];
    if (read(device->node_fd, description, sizeof description - 1) <= 0) FAIL(ENOENT);
    sscanf(description, "%4s %31s %31[^\n]", device->type, device->bus, device->card);
    if (IS_TYPE("DENY")) FAIL((close(device->node_fd), EACCES));
    int fd = open_shim_file(path + 5, ".frame", O_RDWR | O_CREAT | O_APPEND);
    if (!IS_TYPE("LOOP")) {
        device->frame_bytes = read(fd, frame, sizeof frame);
        close(fd);
        fd = memfd_create("v4l2", 0);
        for (int index = 0; index < BUFFER_COUNT; index++) pwrite(fd, frame, BUFFER_BYTES, index * BUFFER_BYTES);
    }
    devices[fd] = opened;
    return fd;
}
int open64(const char *, int, ...) __attribute__((alias("open")));

int close(int fd) {
    if (fd >= 0 && fd < MAX_FD && devices[fd].type[0]) {
        syscall(SYS_close, devices[fd].node_fd);
        devices[fd] = (struct device){0};
    }
    return syscall(SYS_close, fd);
}

static int dequeue_buffer(struct device *device, struct v4l2_buffer *buffer) {
    for (;; usleep(1000)) {
        struct stat node;
        struct timespec now;
        if (fstat(device->node_fd, &node) || !node.st_nlink) FAIL(ENODEV);
        clock_gettime(CLOCK_MONOTONIC, &now);
        long now_us = now.tv_sec * 1000000 + now.tv_nsec / 1000;
        if (now_us >= device->next_frame_us && close(open_shim_file("stall", "", O_RDONLY))) {
            device->next_frame_us = now_us + INTERVAL_US;
            buffer->index = __builtin_ctz(device->queued_mask);
            __sync_fetch_and_and(&device->queued_mask, ~(1 << buffer->index));
            buffer->bytesused = device->frame_bytes;
            buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
            return 0;
        }
        if (device->flags & O_NONBLOCK) FAIL(EAGAIN);
    }
}

int ioctl(int fd, unsigned long request, void *argument) {
    if (fd < 0 || fd >= MAX_FD || !devices[fd].type[0]) return syscall(SYS_ioctl, fd, request, argument);
    struct device *device = &devices[fd];
    struct v4l2_capability *capability = argument;
    struct v4l2_format *format = argument;
    struct v4l2_buffer *buffer = argument;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        *capability = (struct v4l2_capability){.driver = "uvcvideo", .device_caps = V4L2_CAP_STREAMING};
        memcpy(capability->card, device->card, 32);
        memcpy(capability->bus_info, device->bus, 32);
        /* As in uvcvideo, both nodes of a camera report the capabilities of the whole device. */
        capability->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_META_CAPTURE;
        if (IS_TYPE("LOOP")) {
            strcpy((char *)capability->driver, "v4l2 loopback");
            capability->capabilities = V4L2_CAP_VIDEO_OUTPUT;
        }
        capability->device_caps |= capability->capabilities & ~(IS_TYPE("META") ? V4L2_CAP_VIDEO_CAPTURE : V4L2_CAP_META_CAPTURE);
        capability->capabilities |= V4L2_CAP_STREAMING | V4L2_CAP_DEVICE_CAPS;
        return 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        format->fmt.pix = (struct v4l2_pix_format){WIDTH, HEIGHT, .field = V4L2_FIELD_NONE};
        memcpy(&format->fmt.pix.pixelformat, device->type, 4);
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)argument)->parm.capture.timeperframe = (struct v4l2_fract){INTERVAL_US, 1000000};
        return 0;
    case VIDIOC_REQBUFS:
        for (int index = 0; index < MAX_FD; index++)
            if (devices[index].is_streaming && !strcmp(devices[index].bus, device->bus)) FAIL(EBUSY);
        ((struct v4l2_requestbuffers *)argument)->count = BUFFER_COUNT;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BUFFER_BYTES;
        buffer->m.offset = buffer->index * BUFFER_BYTES;
        return 0;
    case VIDIOC_QBUF: __sync_fetch_and_or(&device->queued_mask, 1 << buffer->index); return 0;
    case VIDIOC_DQBUF: return dequeue_buffer(device, buffer);
    case VIDIOC_STREAMON: device->is_streaming = 1; return 0;
    case VIDIOC_STREAMOFF:
    case VIDIOC_G_INPUT:
    case VIDIOC_ENUMINPUT: return 0;
    default: FAIL(ENOTTY);
    }
}
