/* How the library behaves in another program, on 3 CPU ranks. It prints nothing unless a check fails.
 * Usage: caller_driver single|serialized|multiple FOLDER */
#include "experts/library/moerig.h"
#include "experts/library/state.h"

#include <hdf5.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHECK(condition) check(condition, __LINE__)
#define WORKS(call) CHECK((call) == MOERIG_OK)
#define ENDS(call, status, words) CHECK((call) == (status) && strstr(moerig_error(), words))
#define REFUSED(call, words) ENDS(call, MOERIG_BAD_INPUT, words)
#define SIZED(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

enum { WIDTH = 8, TOKENS = 6, VALUES = WIDTH * TOKENS };

static const moerig_layer_options SMALL = {
    .size = sizeof SMALL, .width = WIDTH, .expert_width = 8, .experts = 4, .max_tokens = TOKENS};

static int rank;
static float x[VALUES], y[VALUES], x_gradient[VALUES];
static const moerig_forward FORWARD = {
    .size = sizeof FORWARD, .tokens = TOKENS, .x = x, .y = y, .training = 1};
static const moerig_backward BACKWARD = {.size = sizeof BACKWARD, .y_gradient = x, .x_gradient = x_gradient};

static pthread_t main_thread;
static _Atomic bool has_polled_elsewhere;

/* Through MPI's profiling interface. */
int MPI_Testsome(int incount, MPI_Request array_of_requests[], int *outcount, int array_of_indices[],
                 MPI_Status array_of_statuses[])
{
    has_polled_elsewhere |= !pthread_equal(pthread_self(), main_thread);
    return PMPI_Testsome(incount, array_of_requests, outcount, array_of_indices, array_of_statuses);
}

static void check(bool holds, int line)
{
    if (holds)
        return;
    fprintf(stderr, "rank %d, line %d; the last error was: %s\n", rank, line, moerig_error());
    _Exit(1);
}

static long read_status(const char *key)
{
    char line[256];
    long value = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, key, strlen(key)) == 0)
            value = strtol(line + strlen(key), NULL, 10);
    fclose(status);
    return value;
}

static moerig_layer *open_layer(MPI_Comm communicator, double timeout_seconds, moerig_context **context)
{
    moerig_layer *layer = NULL;
    WORKS(moerig_context_create(communicator,
                                SIZED(moerig_context_options, .timeout_seconds = timeout_seconds), context));
    WORKS(moerig_layer_create(*context, &SMALL, &layer));
    return layer;
}

static bool are_close(const float *a, const float *b)
{
    double error = 0, norm = 0;
    for (int index = 0; index < VALUES; index++) {
        error += (a[index] - b[index]) * (a[index] - b[index]);
        norm += b[index] * b[index];
    }
    return norm > 0 && error < 1e-10 * norm;
}

static void layers_of_several_communicators_interleave_and_agree(void)
{
    MPI_Comm communicators[3] = {MPI_COMM_SELF, MPI_COMM_WORLD};
    MPI_Comm_split(MPI_COMM_WORLD, rank == 1, -rank, &communicators[2]);
    moerig_context *contexts[3];
    moerig_layer *layers[3];
    float outputs[3][VALUES], gradients[3][VALUES];
    for (int index = 0; index < 3; index++)
        layers[index] = open_layer(communicators[index], 0, &contexts[index]);
    MPI_Comm_free(&communicators[2]);
    for (int index = 0; index < 3; index++)
        WORKS(moerig_layer_forward(layers[index], SIZED(moerig_forward, .tokens = TOKENS, .x = x,
                                                        .y = outputs[index], .training = 1)));
    for (int index = 2; index >= 0; index--) {
        WORKS(moerig_layer_backward(layers[index],
                                    SIZED(moerig_backward, .y_gradient = x, .x_gradient = gradients[index])));
        WORKS(moerig_layer_sum_gradients(layers[index], NULL));
        moerig_context_destroy(contexts[index]);
    }
    for (int index = 1; index < 3; index++)
        CHECK(are_close(outputs[index], outputs[0]) && are_close(gradients[index], gradients[0]));
}

static void bad_options_are_refused_on_all_ranks(moerig_context *context)
{
    moerig_context *none = context;
    moerig_layer *layer = NULL;
    MPI_Comm all = MPI_COMM_WORLD;
    REFUSED(moerig_context_create(MPI_COMM_NULL, NULL, &none), "communicator is null");
    CHECK(!none);
    REFUSED(moerig_context_create(all, NULL, rank == 1 ? NULL : &none), "rank 1: the place");
    REFUSED(moerig_context_create(all, SIZED(moerig_context_options, .device = rank ? "cpu" : "tpu"), &none),
            "'tpu'");
    REFUSED(moerig_context_create(all, SIZED(moerig_context_options, .expert_ranks = 2), &none),
            "an expert_ranks");
    REFUSED(moerig_context_create(all, SIZED(moerig_context_options, .expert_ranks = rank == 2), &none),
            "rank 0 has expert_ranks=3, but rank 2 has expert_ranks=1");
    REFUSED(moerig_context_create(all, SIZED(moerig_context_options, .transport = "nccl"), &none),
            "use transport mpi");

    moerig_layer_options options = SMALL;
    REFUSED(moerig_layer_create(NULL, &options, &layer), "NULL");
    REFUSED(moerig_layer_create(context, rank == 2 ? NULL : &options, &layer), "rank 2: the pointer");
    options.top_k = rank == 1 ? 1 : 2;
    REFUSED(moerig_layer_create(context, &options, &layer), "rank 0 has top_k=2, but rank 1 has top_k=1");
    options.top_k = 5;
    REFUSED(moerig_layer_create(context, &options, &layer), "top_k is 5");
    options = SMALL;
    options.router = "magic";
    REFUSED(moerig_layer_create(context, &options, &layer), "router is none of softmax");
    options = SMALL;
    options.experts = 2;
    REFUSED(moerig_layer_create(context, &options, &layer), "expert_ranks is 3");
    options.router = "expert-choice";
    options.experts = 1024;
    options.max_tokens = 1 << 22;
    REFUSED(moerig_layer_create(context, &options, &layer), "lower max_tokens");
    options = SMALL;
    options.bias_rate = -1;
    REFUSED(moerig_layer_create(context, &options, &layer), "bias_rate (-1) and capacity_factor (0)");
    options = SMALL;
    options.experts = 1024;
    options.width = options.expert_width = 1 << 16;
    REFUSED(moerig_layer_create(context, &options, &layer), "MB free");
    CHECK(!layer);
}

static void misused_passes_are_refused_on_all_ranks(moerig_layer *layer)
{
    moerig_forward forward = FORWARD;
    REFUSED(moerig_layer_forward(NULL, &FORWARD), "NULL");
    REFUSED(moerig_layer_backward(layer, &BACKWARD), "no forward");
    REFUSED(moerig_layer_sum_gradients(layer, NULL), "no new gradients");
    REFUSED(moerig_layer_statistics(layer, SIZED(moerig_statistics)), "before the first forward");
    REFUSED(moerig_layer_tensor(layer, 3, SIZED(moerig_tensor)), "0 to 2");
    forward.tokens += rank == 2;
    REFUSED(moerig_layer_forward(layer, &forward), "rank 2: tokens is 7");
    forward = FORWARD;
    forward.x = rank == 1 ? NULL : x;
    REFUSED(moerig_layer_forward(layer, &forward), "rank 1: x is NULL");
    forward.x = y;
    REFUSED(moerig_layer_forward(layer, &forward), "overlaps");
    forward = FORWARD;
    forward.training = rank;
    REFUSED(moerig_layer_forward(layer, &forward), "rank 1 has training=1");
    forward.training = 0;
    WORKS(moerig_layer_forward(layer, &forward));
    REFUSED(moerig_layer_backward(layer, &BACKWARD), "no forward");

    WORKS(moerig_layer_forward(layer, &FORWARD));
    REFUSED(rank == 1 ? moerig_layer_forward(layer, &FORWARD) : moerig_layer_backward(layer, &BACKWARD),
            "rank 0 has call=backward, but rank 1 has call=forward");
    REFUSED(moerig_layer_backward(layer, SIZED(moerig_backward, .y_gradient = y)), "x_gradient is NULL");
    WORKS(moerig_layer_backward(layer, &BACKWARD));
    REFUSED(moerig_layer_backward(layer, &BACKWARD), "no forward");
    REFUSED(moerig_layer_update_bias(layer, NULL), "bias_rate");
    WORKS(moerig_layer_sum_gradients(layer, NULL));
    REFUSED(moerig_layer_sum_gradients(layer, NULL), "no new gradients");
    WORKS(moerig_layer_forward(layer, SIZED(moerig_forward, .training = 1))); /* no rank has a token */
    WORKS(moerig_layer_backward(layer, SIZED(moerig_backward, .balance_loss = 1)));
    moerig_tensor router = {.size = sizeof router};
    WORKS(moerig_layer_tensor(layer, 0, &router));
    CHECK(router.gradients[0] == 0);
}

enum { ROOM = 1 << 14 };

/* All that a layer that borrows needs, but for a gate. */
typedef struct {
    moerig_context *context;
    moerig_layer *layer;
    float router[4 * WIDTH], up[4 * 16 * WIDTH], down[4 * WIDTH * 8];
    float saved[ROOM], scratch[ROOM], plan[ROOM];
    moerig_loan loan;
    moerig_forward forward;
    moerig_backward backward;
} borrower;

static borrower *open_borrower(MPI_Comm communicator)
{
    borrower *made = calloc(1, sizeof *made);
    for (int index = 0; index < 4 * 16 * WIDTH; index++)
        made->up[index] = made->down[index / 2] = (float)(index * 5 % 13 - 6) / 16;
    WORKS(moerig_context_create(communicator, NULL, &made->context));
    WORKS(moerig_layer_create(
        made->context,
        SIZED(moerig_layer_options, .width = WIDTH, .expert_width = 8, .experts = 4, .borrows = 1),
        &made->layer));
    made->loan = (moerig_loan){sizeof made->loan,    TOKENS,      sizeof made->saved, sizeof made->plan,
                               sizeof made->scratch, made->saved, made->plan,         made->scratch,
                               made->router,         made->up,    made->down};
    made->forward = FORWARD;
    made->backward = BACKWARD;
    made->forward.loan = made->backward.loan = &made->loan;
    made->backward.x = x;
    return made;
}

static void close_borrower(borrower *lent)
{
    moerig_context_destroy(lent->context);
    free(lent);
}

static void misused_loans_are_refused_on_all_ranks(moerig_layer *owner)
{
    borrower *lent = open_borrower(MPI_COMM_WORLD);
    moerig_layer *layer = lent->layer, *none = NULL;
    moerig_layer_options options = {
        .size = sizeof options, .width = WIDTH, .expert_width = 8, .experts = 4, .borrows = 1};
    options.router = "sinkhorn";
    REFUSED(moerig_layer_create(lent->context, &options, &none), "set sequence_length");
    options.shared_experts = 1;
    REFUSED(moerig_layer_create(lent->context, &options, &none), "takes no max_tokens, shared_experts");
    REFUSED(moerig_trace_start(lent->context, SIZED(moerig_trace_options, .path = "lent.h5")), "step_tokens");
    REFUSED(moerig_layer_sum_gradients(layer, NULL), "keeps no gradients");

    REFUSED(moerig_layer_forward(owner, &lent->forward), "takes no loan");
    REFUSED(moerig_layer_backward(owner, SIZED(moerig_backward, .up_gradient = y)), "gradients of its own");
    REFUSED(moerig_layer_forward(layer, &FORWARD), "moerig_loan is NULL");
    REFUSED(moerig_layer_backward(layer, &lent->backward), "plan is from no forward");
    REFUSED(rank == 2 ? moerig_context_agree(lent->context, NULL, "no memory")
                      : moerig_layer_forward(layer, &lent->forward),
            "rank 2: no memory");
    lent->loan.max_tokens += rank == 1;
    REFUSED(moerig_layer_forward(layer, &lent->forward), "rank 1 has max_tokens=7");
    lent->loan.max_tokens = 1 << 16;
    REFUSED(moerig_layer_forward(layer, &lent->forward), "too small");
    lent->loan.max_tokens = TOKENS;

    void *earlier = malloc(sizeof lent->plan);
    WORKS(moerig_layer_forward(layer, &lent->forward));
    memcpy(earlier, lent->plan, sizeof lent->plan);
    WORKS(moerig_layer_forward(layer, &lent->forward));
    lent->loan.plan = rank == 1 ? earlier : lent->loan.plan;
    REFUSED(moerig_layer_backward(layer, &lent->backward), "rank 0 has forward=2, but rank 1 has forward=1");
    lent->forward.training = 0;
    WORKS(moerig_layer_forward(layer, &lent->forward));
    REFUSED(moerig_layer_backward(layer, &lent->backward), "with training set");
    free(earlier);
    close_borrower(lent);
}

static void bad_experts_of_a_caller_s_gate_are_refused_on_all_ranks(moerig_layer *layer)
{
    int64_t experts[TOKENS][2] = {{0, 1}, {2, 3}, {3, 0}, {1, 2}, {0, 1}, {2, 1}};
    moerig_forward forward = FORWARD;
    forward.experts = *experts;
    forward.weights = x;
    REFUSED(moerig_layer_forward(layer, &forward), "own_gate is 0");
    forward.own_gate = 1;
    WORKS(moerig_layer_forward(layer, &forward));
    const struct {
        int64_t expert;
        const char *words;
    } faults[] = {{4, "rank 1: token 5 has expert 4, but experts are numbered 0 to 3"},
                  {-1, "expert -1"},
                  {INT64_C(1) << 32, "expert 4294967296"},
                  {2, "token 5 has expert 2 twice"}};
    for (size_t index = 0; index < sizeof faults / sizeof *faults; index++) {
        experts[5][1] = rank == 1 ? faults[index].expert : 1;
        REFUSED(moerig_layer_forward(layer, &forward), faults[index].words);
    }
    WORKS(moerig_layer_backward(layer, &BACKWARD)); /* of the last good one */
}

/* Rank 0 holds experts 0 and 1. With no memory to spare, their rows take several rounds, and are not all
 * saved. */
static void a_loan_that_overflows_gives_what_one_rank_does(void)
{
    const int64_t experts[TOKENS][2] = {{0, 1}, {1, 0}, {0, 1}, {1, 0}, {0, 1}, {1, 0}};
    float outputs[2][VALUES], gradients[2][VALUES], weights_gradients[2][VALUES] = {0};
    for (int is_spread = 0; is_spread < 2; is_spread++) {
        borrower *lent = open_borrower(is_spread ? MPI_COMM_WORLD : MPI_COMM_SELF);
        lent->layer->stack->shape.spare_bytes = 0;
        lent->forward.experts = *experts;
        lent->forward.weights = x;
        lent->forward.own_gate = 1;
        lent->forward.y = outputs[is_spread];
        lent->backward.x_gradient = gradients[is_spread];
        lent->backward.weights_gradient = weights_gradients[is_spread];
        WORKS(moerig_layer_forward(lent->layer, &lent->forward));
        memset(lent->scratch, 0xff, sizeof lent->scratch);
        WORKS(moerig_layer_backward(lent->layer, &lent->backward));
        const moe_layer *planned = lent->layer->stack->layers;
        CHECK(!is_spread || (planned->round_count > 1 && !planned->rows[planned->round_count - 1].is_saved));
        close_borrower(lent);
    }
    CHECK(are_close(outputs[1], outputs[0]) && are_close(gradients[1], gradients[0]) &&
          are_close(weights_gradients[1], weights_gradients[0]));
}

static void one_expert_drops_nothing(void)
{
    moerig_context *context = NULL;
    moerig_layer *layer = NULL;
    moerig_layer_options options = SMALL;
    moerig_statistics statistics = {.size = sizeof statistics};
    options.experts = 1;
    options.capacity_factor = 0.5;
    WORKS(moerig_context_create(MPI_COMM_SELF, NULL, &context));
    WORKS(moerig_layer_create(context, &options, &layer));
    WORKS(moerig_layer_forward(layer, &FORWARD));
    WORKS(moerig_layer_statistics(layer, &statistics));
    CHECK(statistics.load[0] == TOKENS && statistics.dropped[0] == 0);
    moerig_context_destroy(context);
}

/* Each rank's part would fit in the free memory, but the three would not. Nothing is allocated. */
static void ranks_of_one_host_share_its_memory(moerig_context *context)
{
    struct rlimit before;
    moerig_layer *layer = NULL;
    const moerig_layer_options *options =
        SIZED(moerig_layer_options, .width = 4096, .expert_width = 4096, .experts = 3, .max_tokens = 1);
    getrlimit(RLIMIT_DATA, &before);
    setrlimit(RLIMIT_DATA,
              &(struct rlimit){(rlim_t)read_status("VmData:") * 1024 + 800000000, before.rlim_max});
    REFUSED(moerig_layer_create(context, options, &layer), "needs 403 MB");
    setrlimit(RLIMIT_DATA, &before);
}

static void older_and_newer_structs_work(moerig_context *context)
{
    moerig_layer *layer = NULL;
    struct {
        moerig_layer_options known;
        int64_t later;
    } options = {SMALL, 0};
    options.known.shared_experts = 1;
    options.known.size = offsetof(moerig_layer_options, top_k);
    WORKS(moerig_layer_create(context, &options.known, &layer));
    CHECK(moerig_layer_tensor_count(layer) == 3); /* no shared expert */
    options.known.size = sizeof options;
    options.known.inference_only = 1;
    WORKS(moerig_layer_create(context, &options.known, &layer));
    CHECK(moerig_layer_tensor_count(layer) == 5);
    REFUSED(moerig_layer_forward(layer, &FORWARD), "inference_only");

    struct {
        moerig_tensor known;
        int64_t later;
    } tensor = {{.size = offsetof(moerig_tensor, count), .count = -1}, -1};
    WORKS(moerig_layer_tensor(layer, 0, &tensor.known));
    CHECK(tensor.known.weights && !tensor.known.gradients && tensor.known.count == -1);
    tensor.known.size = sizeof tensor;
    WORKS(moerig_layer_tensor(layer, 0, &tensor.known));
    CHECK(tensor.known.count == (int64_t)4 * WIDTH && tensor.later == 0 &&
          tensor.known.size == sizeof tensor);

    options.later = 1;
    REFUSED(moerig_layer_create(context, &options.known, &layer), "install a later moerig");
    options.known.size = 0;
    REFUSED(moerig_layer_create(context, &options.known, &layer), "sizeof(moerig_layer_options)");
}

static void a_trace_overwrites_nothing_unasked(moerig_context *context, moerig_layer *layer)
{
    moerig_layer *late = NULL;
    REFUSED(moerig_trace_step(context, NULL), "no trace");
    ENDS(moerig_trace_start(context, SIZED(moerig_trace_options, .path = "not --yet-made/trace.h5")),
         MOERIG_FAILED, "not --yet-made/");
    REFUSED(moerig_trace_start(context, SIZED(moerig_trace_options, .path = "")), "name the trace's file");
    CHECK(rank != 0 || mkfifo("pipe", 0600) == 0);
    REFUSED(moerig_trace_start(context, SIZED(moerig_trace_options, .path = "pipe", .replace = 1)),
            "not a plain file");
    WORKS(moerig_trace_start(context, SIZED(moerig_trace_options, .path = "trace.h5")));
    REFUSED(moerig_layer_create(context, &SMALL, &late), "before moerig_trace_start");
    moerig_context *second = NULL;
    open_layer(MPI_COMM_WORLD, 0, &second);
    REFUSED(moerig_trace_start(second, SIZED(moerig_trace_options, .path = "trace.h5", .replace = 1)),
            "still being written");
    moerig_context_destroy(second);
    WORKS(moerig_trace_stop(context));
    REFUSED(moerig_trace_start(context, SIZED(moerig_trace_options, .path = "trace.h5")), "exists");
    WORKS(moerig_trace_start(context, SIZED(moerig_trace_options, .path = "trace.h5", .replace = 1)));
    for (int step = 0; step < 3; step++) {
        WORKS(moerig_layer_forward(layer, &FORWARD));
        WORKS(moerig_trace_step(context, NULL));
    }
}

static void a_rank_that_leaves_or_stays_away_hangs_no_other(void)
{
    moerig_context *context = NULL;
    moerig_layer *layer = open_layer(MPI_COMM_WORLD, 0, &context);
    for (int again = 0; again < 2 && rank != 1; again++)
        ENDS(moerig_layer_forward(layer, &FORWARD), MOERIG_FAILED, "rank 1 has destroyed");
    moerig_context_destroy(context);

    layer = open_layer(MPI_COMM_WORLD, 110, &context);
    if (rank == 0) { /* only now is its wait cut short, so that a busy machine cannot trip it */
        context->world->timeout.waiting_seconds /= 1000;
        ENDS(moerig_layer_forward(layer, &FORWARD), MOERIG_FAILED,
             "after 0.1 s of waiting for rank 1; if a rank is only slow, raise timeout_seconds");
    }
    MPI_Barrier(MPI_COMM_WORLD);
    moerig_context_destroy(context); /* the others' messages come when nothing awaits them */
    MPI_Barrier(MPI_COMM_WORLD);
}

typedef struct {
    MPI_Errhandler mpi_handler;
    H5E_auto2_t hdf5_handler;
    void (*signal_handlers[SIGSYS])(int);
    uint64_t environment;
} surroundings;

static void look_around(surroundings *seen)
{
    void *argument = NULL;
    *seen = (surroundings){0};
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &seen->mpi_handler);
    H5Eget_auto2(H5E_DEFAULT, &seen->hdf5_handler, &argument);
    for (int number = 1; number < SIGSYS; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        seen->signal_handlers[number] = action.sa_handler;
    }
    for (char **variable = environ; *variable; variable++)
        for (const char *letter = *variable; *letter; letter++)
            seen->environment = 31 * seen->environment + (unsigned char)*letter;
}

static void *create_elsewhere(void *is_allowed)
{
    moerig_context *context = NULL;
    CHECK((moerig_context_create(MPI_COMM_WORLD, NULL, &context) == MOERIG_OK) == *(bool *)is_allowed);
    moerig_context_destroy(context);
    return NULL;
}

int main(int argc, char **argv)
{
    moerig_context *context = NULL;
    bool has_threads = strcmp(argv[1], "single") != 0;
    const int level = !has_threads                       ? MPI_THREAD_SINGLE
                      : strcmp(argv[1], "multiple") == 0 ? MPI_THREAD_MULTIPLE
                                                         : MPI_THREAD_SERIALIZED;
    int provided = 0, received = -1, is_taken = 0;
    main_thread = pthread_self();
    REFUSED(moerig_context_create(MPI_COMM_WORLD, NULL, &context), "MPI_Init");
    MPI_Init_thread(&argc, &argv, level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    CHECK(provided == level && chdir(argv[2]) == 0);
    for (int index = 0; index < VALUES; index++)
        x[index] = (float)((index * 7 + rank * 3) % 11) - 5;
    surroundings before, after;
    look_around(&before);

    /* This would take any message that the library sent on our communicator. */
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    const long threads = read_status("Threads:");
    moerig_layer *layer = open_layer(MPI_COMM_WORLD, 0, &context);
    CHECK(read_status("Threads:") == threads + has_threads);
    layers_of_several_communicators_interleave_and_agree();
    bad_options_are_refused_on_all_ranks(context);
    misused_passes_are_refused_on_all_ranks(layer);
    misused_loans_are_refused_on_all_ranks(layer);
    bad_experts_of_a_caller_s_gate_are_refused_on_all_ranks(layer);
    a_loan_that_overflows_gives_what_one_rank_does();
    one_expert_drops_nothing();
    ranks_of_one_host_share_its_memory(context);
    older_and_newer_structs_work(context);
    a_trace_overwrites_nothing_unasked(context, layer);
    moerig_context_destroy(context);
    if (level != MPI_THREAD_MULTIPLE)
        a_rank_that_leaves_or_stays_away_hangs_no_other();
    pthread_t thread;
    pthread_create(&thread, NULL, create_elsewhere, &has_threads);
    pthread_join(thread, NULL);
    CHECK(has_threads || !has_polled_elsewhere);

    MPI_Test(&request, &is_taken, MPI_STATUS_IGNORE);
    CHECK(!is_taken);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % 3, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    look_around(&after);
    CHECK(received == (rank + 2) % 3 && memcmp(&before, &after, sizeof before) == 0);

    layer = open_layer(MPI_COMM_WORLD, 0, &context);
    MPI_Finalize();
    REFUSED(moerig_layer_forward(layer, &FORWARD), "MPI_Finalize");
    moerig_context_destroy(context);
    return 0;
}
