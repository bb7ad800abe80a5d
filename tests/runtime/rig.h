/* What the runtime's test cases run on. A case runs on every rank. */
#pragma once

#include "runtime/exchange/exchange.h"
#include "runtime/ranks/join.h"

typedef struct {
    moe_world *world;
    moe_device *device;
    moe_timeline *timeline;
    moe_exchange *exchange;
    char *host, *memory; /* RIG_BYTES each: pinned, and on the device */
} test_rig;

enum { RIG_BYTES = 48 << 20 };

#define RIG_TEAMS MOE_TEAM_PIPELINE /* those before it have transfers */

typedef struct {
    const char *name; /* NULL ends a list */
    moe_status (*run)(test_rig *rig);
} rig_case;

extern const rig_case world_cases[], huge_cases[], exchange_cases[], timeline_cases[];
extern const rig_case shard_cases[], overlap_cases[], stream_cases[], thread_cases[];
extern const rig_case channel_cases[], patience_cases[];

/* Notes the first false expectation of a case and carries on, so that the ranks stay in step. */
void rig_expect(bool holds, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Fails with what was noted, and forgets it. */
moe_status rig_verdict(void);

extern const moe_label RIG_LABEL;

/* Of many magnitudes, so that the order of a sum shows in its bits. */
float rig_value(int rank, size_t i);

/* Each queues a copy from the start of `host` to that of `memory`; the second, of this rank's values. */
moe_status rig_upload(test_rig *rig, size_t bytes);
moe_status rig_upload_values(test_rig *rig, size_t count);

/* Finishes a transfer, and copies `memory` to `host` from byte `first` on. It waits only for the compute
 * stream: the exchange must order itself against that. */
moe_status rig_finish_and_download(test_rig *rig, moe_ticket ticket, size_t first, size_t bytes);

/* Gives a CPU's streams clocks of their own, which only the test moves: an event reads its stream's. */
extern double rig_stream_seconds[MOE_STREAMS];
void rig_script_clocks(moe_device *device);

/* MPI, on such a device, for the cases of scripted_cases.c. */
moe_transport_ops rig_scripted_transport(bool blocks_host);

/* The device that MOERIG_TEST_DEVICE names; ranks take the GPUs in turn. */
moe_status rig_open_device(int host_rank, moe_device **device);
