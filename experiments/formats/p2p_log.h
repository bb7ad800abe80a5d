/* The output of CUDA's sample p2pBandwidthLatencyTest, as saved or pasted. */
#pragma once

#include "runtime/status.h"
#include "runtime/topology.h"

/* The figures are those with peer-to-peer on, which are a copy through the host's where a pair has none. */
typedef struct {
    int gpus;
    double gb_per_s[MOE_MAX_GPUS][MOE_MAX_GPUS]; /* each way, while both ways are busy; 0 on the diagonal */
    double latency_seconds;                      /* the mean over pairs; 0 if the output has none */
    int peer_pairs;                              /* ordered pairs with peer access; 0 if it does not say */
} moe_p2p_log;

/* Whether clean text (pasted_text.h) has a heading of that output. */
bool moe_looks_like_p2p_log(const char *text);

/* Refuses, with the reason, output with no whole bidirectional matrix of two or more GPUs. */
moe_status moe_p2p_log_read(const char *text, const char *name, moe_p2p_log *log);
