#include "experiments/rig/predict/workload.h"

#include "experiments/model/buckets.h"
#include "experiments/model/parameters.h"
#include "experiments/training/plan.h"
#include "experts/journey.h"
#include "router/placement.h"

#include <math.h>
#include <string.h>

/* The optimiser is bound by memory, so its time gives the memory's rate. It reads a gradient twice, and
 * reads and writes a weight and two moments; on a GPU it writes the operand too. */
static const double optimiser_bytes = 32;

/* Each way, a journey's vector is read and written by the pack, written as a sum, and read back at its
 * source. */
static const double journey_moves = 8;
static const double gpu_layer_seconds = 60e-6;

/* On a narrow wire the pack writes a record instead, and three more passes each way turn it to and from
 * reals. */
static const double narrow_vector_moves = 12, narrow_record_moves = 8;

/* For each number of a token's width in a layer: the bytes that two norms and the rotation move, both ways.
 */
static const double norm_bytes = 64;
static const double memory_spread[MOE_OUTLOOKS] = {0.85, 1, 1.15};

/* `step` counts the trace's digested steps. */
static void route_layer(const moe_workload *work, int step, int layer, int expert_ranks,
                        moe_layer_routing *routing)
{
    const moe_trace_shape shape = work->trace->shape;
    const size_t index = (size_t)step * shape.layers + layer;
    const int64_t *load = work->trace->loads + index * shape.experts;
    const int32_t *sample = work->trace->samples + index * shape.sample_tokens * shape.top_k;
    const moe_placement placement = {.experts = shape.experts, .expert_ranks = expert_ranks};
    const double tokens = (double)work->trace->options.batch * work->config.context;

    *routing = (moe_layer_routing){0};
    int owners[MOE_MAX_EXPERTS];
    for (int expert = 0; expert < shape.experts; expert++) {
        owners[expert] = moe_placement_owner(placement, expert);
        routing->rows[owners[expert]] += (double)load[expert] / tokens;
    }
    /* The step's own load says how many rows an expert rank had. The sample says how often rows share a
     * journey. */
    int rows[MOE_MAX_RANKS] = {0}, visits[MOE_MAX_RANKS] = {0};
    for (int token = 0; token < shape.sample_tokens; token++) {
        uint64_t visited = 0;
        for (int choice = 0; choice < shape.top_k; choice++) {
            const int expert = sample[token * shape.top_k + choice];
            if (expert < 0)
                continue;
            const int expert_rank = owners[expert];
            rows[expert_rank]++;
            visits[expert_rank] += !(visited >> expert_rank & 1);
            visited |= UINT64_C(1) << expert_rank;
        }
    }
    for (int expert_rank = 0; expert_rank < expert_ranks; expert_rank++)
        routing->visits[expert_rank] =
            fmin(1, routing->rows[expert_rank] *
                        (rows[expert_rank] > 0 ? (double)visits[expert_rank] / rows[expert_rank] : 1));
}

void moe_workload_route_all(const moe_workload *work, int expert_ranks, moe_layer_routing *routing)
{
    for (int step = 0; step < work->trace->steps; step++)
        for (int layer = 0; layer < work->config.layers; layer++)
            route_layer(work, step, layer, expert_ranks, routing++);
}

static double parameter_bytes(const moe_workload *work)
{
    return optimiser_bytes + (work->trace->is_on_gpus ? work->real_bytes : 0);
}

/* What an expert's parameter costs the optimiser, as a share of a dense one's. A lone replica's gradient is
 * read only once, if one product gave it whole. */
static double expert_update_share(const moe_workload *work, moe_step_layout step)
{
    const bool is_whole = step.micro_batches == 1 && (step.expert_ranks == 1 || step.overlap <= 1);
    return step.ranks == step.expert_ranks && is_whole ? 1 - sizeof(float) / parameter_bytes(work) : 1;
}

double moe_workload_parameters(const moe_workload *work, moe_step_layout step, int expert_rank)
{
    const int held =
        moe_placement_count((moe_placement){work->config.experts, step.expert_ranks}, expert_rank);
    const double experts = work->expert_parameters * held * work->config.layers * step.expert_ranks;
    return (work->dense_parameters + experts * expert_update_share(work, step)) / step.ranks;
}

double moe_workload_journey_factor(const moe_workload *work, moe_wire_format wire)
{
    const size_t real_bytes = (size_t)work->real_bytes;
    if (!moe_wire_is_narrow(wire, real_bytes))
        return 1;
    const double record_bytes =
        (double)moe_journey_bytes(wire, real_bytes, work->config.width, 0, MOE_PHASE_COMBINE);
    return (narrow_vector_moves +
            narrow_record_moves * record_bytes / (work->config.width * work->real_bytes)) /
           journey_moves;
}

static double byte_seconds(const moe_workload *work, const moe_costs *costs)
{
    return costs->journey / (journey_moves * work->config.width * work->real_bytes);
}

/* It reads the experts' weights both ways, and reads and writes their gradients. On the CPU, BLAS first
 * copies the weights into an order of its own, so they move three times. */
double moe_workload_chunk_seconds(const moe_workload *work, const moe_costs *costs, double experts)
{
    const double weight_bytes = (work->trace->is_on_gpus ? 1 : 3) * work->real_bytes;
    return costs->layer +
           experts * work->expert_parameters * 2 * (weight_bytes + sizeof(float)) * byte_seconds(work, costs);
}

/* Every value is read and written in bf16. The own shard is read and written, and the others' read. */
double moe_workload_bf16_seconds(const moe_workload *work, const moe_costs *costs, double values,
                                 int replicas)
{
    const double fp32 = sizeof(float), bf16 = sizeof(uint16_t);
    const double bytes = fp32 + bf16 + (2 * fp32 + (replicas - 1) * bf16) / replicas;
    return replicas > 1 ? values * bytes * byte_seconds(work, costs) : 0;
}

static void count_parameters(moe_workload *work)
{
    moe_parameters table;
    moe_parameters_create(&table, &work->config);
    const moe_block_tensors *block = table.blocks;
    work->shared_parameters =
        (double)(moe_tensor_count(block->shared_up) + moe_tensor_count(block->shared_down));
    work->block_parameters = (double)(moe_tensor_count(block->qkv) + moe_tensor_count(block->attention_out) +
                                      moe_tensor_count(block->router)) +
                             work->shared_parameters;
    work->head_parameters = work->config.tied_embeddings ? 0 : (double)moe_tensor_count(table.head);
    work->dense_parameters = work->expert_parameters = 0;
    for (const moe_tensor *tensor = table.tensors; tensor < table.tensors + table.tensor_count; tensor++)
        if (tensor->optimiser != MOE_UNTRAINED)
            *(tensor->experts ? &work->expert_parameters : &work->dense_parameters) +=
                (double)moe_bucket_room(moe_tensor_count(tensor));
    work->expert_parameters /= work->config.layers * work->config.experts;
    moe_parameters_destroy(&table);
}

/* The journeys of a step of the trace itself, over all ranks and layers. */
static double traced_journeys(const moe_workload *work, double tokens)
{
    const int expert_ranks = work->trace->shape.expert_ranks;
    double visits = 0;
    for (int step = 0; step < work->trace->steps; step++)
        for (int layer = 0; layer < work->config.layers; layer++) {
            moe_layer_routing routing;
            route_layer(work, step, layer, expert_ranks, &routing);
            for (int expert_rank = 0; expert_rank < expert_ranks; expert_rank++)
                visits += routing.visits[expert_rank];
        }
    return visits / work->trace->steps * tokens * (expert_ranks - 1) / expert_ranks;
}

static double traced_rows(const moe_workload *work, double tokens)
{
    const moe_trace_digest *trace = work->trace;
    const size_t layers = (size_t)trace->steps * trace->shape.layers;
    double rows = 0;
    for (size_t index = 0; index < layers * trace->shape.experts; index++)
        rows += (double)trace->loads[index];
    return rows / (double)layers / tokens;
}

static double memory_rate(const moe_workload *work)
{
    return parameter_bytes(work) / work->measured.parameter;
}

static void measure_costs(moe_workload *work)
{
    const moe_trace_digest *trace = work->trace;
    const moe_model_config *config = &work->config;
    const int ranks = trace->shape.ranks, expert_ranks = trace->shape.expert_ranks;
    const double tokens = (double)trace->options.batch * config->context, *parts = trace->part_seconds;
    moe_costs *costs = &work->measured;

    work->token_rows = traced_rows(work, tokens) + config->shared_experts;
    const double experts = work->expert_parameters * config->experts * config->layers;
    const int micro_batches = (int)ceil((double)trace->options.batch / ranks / work->trace_micro_batch);
    const moe_step_layout step = {ranks, expert_ranks, micro_batches, trace->options.overlap};
    const double parameters = work->dense_parameters + experts * expert_update_share(work, step);
    costs->parameter = parts[MOE_PART_OPTIMISER] / parameters;
    costs->attention = parts[MOE_PART_ATTENTION] / tokens / config->layers;
    costs->router = parts[MOE_PART_ROUTER] / tokens / config->layers;
    costs->head = parts[MOE_PART_HEAD] / tokens;
    costs->journey = journey_moves * config->width * work->real_bytes / memory_rate(work);
    costs->layer = trace->is_on_gpus ? gpu_layer_seconds : 0;

    /* What the trace paid for sending is taken out of its experts' time, and paid again where it is due. */
    const int further_chunks = trace->options.overlap > 1 ? trace->options.overlap : 0;
    const double layer_seconds =
        costs->layer +
        further_chunks * moe_workload_chunk_seconds(work, costs, (double)config->experts / expert_ranks);
    const double journey_seconds = costs->journey * moe_workload_journey_factor(work, trace->options.wire);
    double sending = 0;
    if (expert_ranks > 1)
        sending += journey_seconds * traced_journeys(work, tokens) +
                   layer_seconds * config->layers * micro_batches * ranks;
    if (trace->options.gradient_wire == MOE_GRADIENT_WIRE_BF16)
        sending +=
            ranks * (moe_workload_bf16_seconds(work, costs, work->dense_parameters, ranks) +
                     moe_workload_bf16_seconds(work, costs, experts / expert_ranks, ranks / expert_ranks));
    const double kept = sending > parts[MOE_PART_EXPERTS] / 2 ? parts[MOE_PART_EXPERTS] / 2 / sending : 1;
    costs->journey *= kept;
    costs->layer *= kept;
    costs->row = (parts[MOE_PART_EXPERTS] - kept * sending) / tokens / config->layers / work->token_rows;
    if (trace->options.recompute) {
        costs->attention /= 1 + MOE_FORWARD_SHARE;
        costs->row /= 1 + MOE_UP_SHARE;
    }
}

typedef struct {
    const moe_card *from, *to;
    double memory_rate; /* measured on `from` */
    moe_outlook outlook;
} scaling;

static double scale_memory(scaling by, double seconds)
{
    return seconds * by.from->memory_rate / by.to->memory_rate * memory_spread[by.outlook];
}

/* The time to move `bytes` scales with the memory, and the rest with the tensor cores. A slower card is
 * easier to keep busy, so it reaches at least the share of its rating that the traced one did; a faster, at
 * most. */
static double scale_part(scaling by, double seconds, double flops, double bytes)
{
    const double memory_seconds = fmin(bytes / by.memory_rate, seconds / 2);
    const double reached = flops / (seconds - memory_seconds) / by.from->flops;
    const double same = fmin(fmax(reached, by.to->least_reach), by.to->most_reach);
    const double other = by.to->flops < by.from->flops ? by.to->most_reach : by.to->least_reach;
    const double reach[MOE_OUTLOOKS] = {fmax(same, other), (same + other) / 2, fmin(same, other)};
    return scale_memory(by, memory_seconds) + flops / (by.to->flops * reach[by.outlook]);
}

static moe_costs scale_costs(const moe_workload *work, scaling by)
{
    const moe_model_config *config = &work->config;
    const moe_costs *costs = &work->measured;
    const double width = config->width, vector_bytes = width * work->real_bytes;
    const double attention_flops =
        6 * (work->block_parameters - work->shared_parameters) + 6.0 * config->context * width;
    const double combine_bytes = 2 * vector_bytes * (1 + 1.0 / config->top_k);
    return (moe_costs){
        .attention = scale_part(by, costs->attention, attention_flops, norm_bytes * width),
        .router = scale_memory(by, costs->router),
        .row = scale_part(by, costs->row, moe_expert_flops(config->width, config->expert_width, 1),
                          combine_bytes),
        .journey = scale_memory(by, costs->journey),
        .layer = costs->layer,
        .head = scale_part(by, costs->head, 6 * width * config->vocab, 2 * work->real_bytes * config->vocab),
        .parameter = scale_memory(by, costs->parameter),
    };
}

moe_status moe_workload_make(moe_workload *work, const moe_trace_digest *trace, const moe_card *card)
{
    if (trace->shared_gpu)
        return MOE_REFUSE("the run's ranks shared a GPU, so its timings are not those of a card; train a few "
                          "dozen steps with --ranks 1, and predict from that run");
    const moe_card *traced = trace->is_on_gpus ? moe_card_of_device(trace->device_name) : NULL;
    if (card && !traced)
        return MOE_REFUSE(
            "--card scales from a GPU whose rating is known, but the run was on %s%s; leave the "
            "option out, or trace another run",
            trace->is_on_gpus ? "" : "the CPU, ", trace->device_name);
    const moe_options *run = &trace->options;
    *work = (moe_workload){
        .trace = trace,
        .trace_micro_batch =
            moe_choose_micro_batch(run->micro_batch, run->batch, trace->shape.ranks, run->model.context),
        .card = card ? card : traced,
        .is_scaled = card && card != traced,
        .real_bytes = (double)moe_real_bytes(trace->is_on_gpus ? MOE_DEVICE_CUDA : MOE_DEVICE_CPU)};
    work->memory_bytes = work->card ? work->card->memory_bytes : 0;
    MOE_TRY(moe_model_config_from_options(run, &work->config));
    count_parameters(work);
    measure_costs(work);
    for (moe_outlook outlook = 0; outlook < MOE_OUTLOOKS; outlook++)
        work->costs[outlook] = card && card != traced
                                   ? scale_costs(work, (scaling){traced, card, memory_rate(work), outlook})
                                   : work->measured;
    return MOE_OK;
}
