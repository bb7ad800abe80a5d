/* The versions of the program and of the libraries that it runs on. */
#pragma once

#define MOE_VERSION "0.1.0"

typedef struct {
    char mpi[64];                             /* "Open MPI v4.1.4" */
    char nccl[16], cuda[16], cuda_driver[16]; /* "2.28.3", "13.0"; empty without CUDA, or without a driver */
} moe_versions;

/* Needs no world and no device. */
moe_versions moe_library_versions(void);
