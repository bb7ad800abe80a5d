/* moerig's mixture-of-experts layer, for C and C++ programs. The manual is docs/library.md.
 *
 * - A struct begins with its own size. Zero it, set `size` to its sizeof, and fill in what you need: a field
 *   of 0 takes its default. Later versions only append fields. A struct from a later header is accepted if
 *   the fields that this library does not know are 0.
 * - All ranks of a context make its collective calls, in the same order. If one rank's arguments are
 *   refused, or the ranks disagree, all get MOERIG_BAD_INPUT with one message, and nothing has changed.
 * - A context and its layers are for one thread at a time.
 * - Arrays are row-major. Reals are floats in host memory on the CPU, and bf16 in device memory on a GPU.
 * - Nothing here prints or exits. */
#ifndef MOERIG_H
#define MOERIG_H

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int moerig_status;
enum {
    MOERIG_OK = 0,
    MOERIG_FAILED = 1,   /* after a timeout or a device's fault, the context can only be destroyed */
    MOERIG_BAD_INPUT = 2 /* the call was refused */
};

/* What went wrong in this thread's last call, if that failed. Valid until the thread's next call. */
const char *moerig_error(void);

/* The library's version, such as "0.1.0". */
const char *moerig_version(void);

/* Contexts: the ranks of a communicator, each with a device. Any number of layers share one. */

typedef struct moerig_context moerig_context;

typedef struct {
    size_t size;
    const char *device;     /* "cpu", the default; or "cuda", for the calling thread's current GPU */
    const char *transport;  /* "nccl", the default on GPUs; or "mpi" */
    double timeout_seconds; /* a wait for another rank or the GPU fails within this; 300 by default */
    int64_t expert_ranks;   /* the ranks in a group that holds each expert once; by default all */
} moerig_context_options;

/* Collective over `communicator`, of which it keeps a private copy. MPI must be running, at any thread
 * level. `options` may be NULL for the defaults. */
moerig_status moerig_context_create(MPI_Comm communicator, const moerig_context_options *options,
                                    moerig_context **context);

typedef struct {
    int32_t rank, is_send; /* the peer, and the direction */
    void *data;            /* in host memory */
    size_t bytes;          /* never 0 */
} moerig_message;

/* Messages that are to move at once. Those of one topic between two ranks pair up in order. */
typedef struct {
    void *owner; /* that of moerig_ranks */
    const moerig_message *messages;
    int32_t count, topic;
    double seconds; /* after which to give up */
    int64_t moved;  /* 0; to be set to `count`, or to the index of a message that failed */
} moerig_delivery;

/* Ranks that something other than MPI joins, such as torch.distributed. */
typedef struct {
    size_t size;
    int32_t rank, ranks;
    /* Called only in the thread of a call to this library, and never with one rank. */
    void (*move)(moerig_delivery *delivery);
    void *owner;
    const char *name; /* a trace's word for `move`, which must outlast the context; "caller" by default */
} moerig_ranks;

/* As moerig_context_create, with no call to MPI. The transport "mpi" then goes through `move`. */
moerig_status moerig_context_create_over(const moerig_ranks *ranks, const moerig_context_options *options,
                                         moerig_context **context);

/* Collective, and before MPI_Finalize. Also stops its trace and destroys its layers. NULL does nothing. */
void moerig_context_destroy(moerig_context *context);

/* Collective. Gives each rank the largest `*value` of any; `value` may be NULL. A rank whose own checks have
 * failed gives its message as `refusal`, here or in place of any other collective call on the context, and
 * then all get MOERIG_BAD_INPUT with that message. */
moerig_status moerig_context_agree(moerig_context *context, int64_t *value, const char *refusal);

/* Layers: a router, and SwiGLU experts that are shared out among the ranks of each group. */

typedef struct moerig_layer moerig_layer;

typedef struct {
    size_t size;
    int32_t width, expert_width, experts; /* these three and the next have no default */
    int32_t max_tokens;                   /* the most that one rank gives to one forward */
    int32_t top_k;                        /* 2 by default, or 1 with one expert */
    int32_t shared_experts;               /* further ones that every token uses and every rank holds */
    const char *router;      /* "softmax", the default; "sigmoid", "sinkhorn", "expert-choice" or "hash" */
    double capacity_factor;  /* in training, drop what an expert gets beyond this many even shares */
    double bias_rate;        /* the step of moerig_layer_update_bias; by default there is no bias */
    uint64_t seed;           /* of the first weights, which do not depend on the number of ranks */
    int64_t sequence_length; /* within which sinkhorn and expert-choice work; max_tokens by default */
    int32_t raw_weights;     /* if not 0, a token's top_k weights are not scaled to sum to 1 */
    int32_t inference_only;  /* if not 0, no memory is taken for training */
    /* If not 0, the layer has no weights, gradients or memory for tokens: each pass brings a moerig_loan. It
     * then takes no max_tokens, shared_experts or bias_rate, and sequence_length has no default. */
    int64_t borrows;
} moerig_layer_options;

/* Collective. Takes the layer's device memory, and draws its weights. The layer gets the lowest number that
 * its context has free, which keys those weights and the hash router, and is its place in a trace. */
moerig_status moerig_layer_create(moerig_context *context, const moerig_layer_options *options,
                                  moerig_layer **layer);

/* Waits for the layer's queued work, and frees it. NULL does nothing. */
void moerig_layer_destroy(moerig_layer *layer);

/* What a caller lends to one pass of a layer that `borrows`. The layer keeps no pointer to any of it, so any
 * number of forwards may await their backward, or never get one. No memory need be cleared. */
typedef struct {
    size_t size;
    int64_t max_tokens; /* the same on all ranks, and at least each one's tokens in this forward */
    size_t saved_bytes, plan_bytes, scratch_bytes;
    /* Forward writes these two, on the device and on the host. Backward only reads them, or a copy. */
    void *saved, *plan;
    void *scratch;                  /* on the device; free for the stream's later work after the call */
    const void *router, *up, *down; /* reals, shaped as moerig_layer_tensor says; the same for both passes */
} moerig_loan;

/* Sets the three sizes for the loan's max_tokens. If that is 0 and the loan has a forward's `plan`, it first
 * takes max_tokens from there. */
moerig_status moerig_layer_measure(moerig_layer *layer, moerig_loan *loan);

/* Passes. On a GPU a call's work follows what `stream`, a cudaStream_t, holds at the call, and the stream's
 * later work follows the call's. On the CPU `stream` is ignored, and the work is done on return. */

typedef struct {
    size_t size;
    int64_t tokens;     /* this rank's, from 0 to max_tokens */
    const void *x;      /* [tokens, width] reals; in training it must stay as it is until backward */
    void *y;            /* [tokens, width] reals */
    const int32_t *ids; /* [tokens] on the device, for the hash router */
    void *stream;
    int32_t training;     /* if 0, nothing is saved or dropped, and each token is routed by itself */
    int32_t same_weights; /* if not 0, no weight has changed since the last forward, which saves a GPU work */
    const moerig_loan *loan; /* if the layer borrows */
    /* The caller's own gate, in place of the router: each token's distinct experts, and their weights. Both
     * are [tokens, top_k] on the device. The host waits for them, to check them. */
    const int64_t *experts;
    const float *weights;
    /* If given, [2, experts] on the device. Over all ranks' tokens, it gets each expert's choices, and then
     * the sum of each one's probability, which under the caller's gate is its choices / top_k. */
    float *totals;
    int32_t own_gate; /* if not 0, `experts` and `weights` are read */
    int32_t untraced; /* if not 0, a trace leaves out this forward's load, as for a recomputation */
} moerig_forward;

/* Collective. y = the weighted sum of each token's chosen experts, plus the shared ones. Unless it borrows,
 * a layer remembers only its latest forward. */
moerig_status moerig_layer_forward(moerig_layer *layer, const moerig_forward *forward);

typedef struct {
    size_t size;
    const void *y_gradient; /* [tokens, width] reals */
    void *x_gradient;       /* [tokens, width] reals; overwritten */
    void *stream;
    double balance_loss, z_loss; /* the weights with which the two of moerig_statistics join the loss */
    int64_t accumulate;          /* if not 0, adds to the tensors' gradients instead of overwriting them */
    float *weights_gradient;     /* [tokens, top_k] on the device, for the caller's gate; or NULL */
    /* [experts] on the device: the loss's gradient by the sums of probabilities in `totals`, in place of a
     * balance_loss. It reaches this rank's tokens. */
    const float *probabilities_gradient;

    /* The rest are for a layer that borrows. */
    const moerig_loan *loan;
    const void *x;                                       /* as forward had it */
    void *router_gradient, *up_gradient, *down_gradient; /* floats; NULL for a frozen tensor */
    int64_t real_gradients; /* if not 0, those three are reals, and cannot accumulate */
} moerig_backward;

/* Collective, after a forward in training: at most once, unless the layer borrows. It sums no gradient over
 * the ranks: those of the router and the shared experts are from this rank's tokens, and the experts' from
 * its group's. */
moerig_status moerig_layer_backward(moerig_layer *layer, const moerig_backward *backward);

/* Collective, and once after a step's last backward. Sums, without dividing, each gradient over the ranks
 * that hold its tensor, so that all of them have that of the whole loss. */
moerig_status moerig_layer_sum_gradients(moerig_layer *layer, void *stream);

/* Collective. Moves each expert's bias by bias_rate towards an even load, judging by the forwards in training
 * since the last update. */
moerig_status moerig_layer_update_bias(moerig_layer *layer, void *stream);

/* Weights and gradients. They are floats in the device's memory, which the caller may read and write between
 * calls, though a forward and its backward need the same weights. They stay in place until the layer is
 * destroyed. Of a layer that borrows, both pointers are NULL. */

typedef struct {
    size_t size;
    const char *name;     /* "router", "up", "down", "shared_up", "shared_down" or "router_bias" */
    float *weights;       /* [matrices, rows, columns] */
    float *gradients;     /* the same shape; NULL for the bias, and under inference_only */
    int64_t count;        /* matrices * rows * columns */
    int32_t matrices;     /* one for each expert that this rank holds, or else 1 */
    int32_t first_expert; /* whose the first matrix is; -1 for a tensor that every rank holds */
    int32_t rows, columns;
} moerig_tensor;

/* How many tensors the layer has, which depends on its options; 0 for NULL. */
int moerig_layer_tensor_count(const moerig_layer *layer);

/* Fills in tensor `index`, whose `size` the caller has set. */
moerig_status moerig_layer_tensor(const moerig_layer *layer, int index, moerig_tensor *tensor);

/* Of one forward, over all ranks. The lists are in host memory, and last until the layer's next call. */
typedef struct {
    size_t size;
    int64_t tokens;
    double balance_loss, z_loss;   /* means over the tokens, without their weights */
    const int64_t *load, *dropped; /* [experts]: the choices that each computed, and lost to its capacity */
} moerig_statistics;

/* Waits for the latest forward, and fills in `statistics`, whose `size` the caller has set. */
moerig_status moerig_layer_statistics(moerig_layer *layer, moerig_statistics *statistics);

/* Traces: the load and the communication of all a context's layers, step by step, in an HDF5 file. */

typedef struct {
    size_t size;
    const char *path;    /* which rank 0 writes */
    int64_t steps;       /* for a report: how many are planned */
    int64_t step_tokens; /* for a report: over all ranks; by default max_tokens on each, if layers have it */
    int64_t replace;     /* if 0, a file that is already at `path` is refused */
} moerig_trace_options;

/* Collective. Begins the first step. The layers must have the same number of experts, and no more can be
 * created until the trace stops. */
moerig_status moerig_trace_start(moerig_context *context, const moerig_trace_options *options);

/* What only the caller knows of a step. Rank 0's is recorded. */
typedef struct {
    size_t size;
    double loss, learning_rate, gradient_norm;
} moerig_step;

/* Collective. Waits for the step's work, records it, and begins the next. `step` may be NULL. If the file
 * cannot be written, the trace stops and the layers go on working. */
moerig_status moerig_trace_step(moerig_context *context, const moerig_step *step);

/* Collective. Completes the file, without the step that was begun. */
moerig_status moerig_trace_stop(moerig_context *context);

#ifdef __cplusplus
}
#endif

#endif
