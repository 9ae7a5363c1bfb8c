/* From logits to surprise, KL divergence and top-1 agreement, or to a token. A block takes one token. A vocabulary is
 * too long to sum in float, so the sums of chunks are added in double. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/reduce.cuh"

namespace oq {
namespace {

struct keep_first {
    DEVICE size_t operator()(size_t a, size_t b) const {
        return smaller(a, b);
    }
};

DEVICE chunk exponential(const chunk &x) {
    return make_chunk([&](unsigned i) { return expf(x.at[i]); });
}

/* The cap keeps the order of the logits, so the top is found without it: its rounding could make ties. */
struct distribution {
    const float *logits;
    float cap, peak;
    size_t top;
    double sum = 0; /* of exp(logit - peak) */

    DEVICE distribution(const float *all, size_t count, float logit_cap)
        : logits(all + block_index() * count), cap(logit_cap), top(count) {
        float largest = -INFINITY;
        for (size_t j = first_chunk(); j < count; j += chunk_stride())
            largest = largest_of(load(logits + j, count - j, -INFINITY), largest);
        largest = block_reduce(largest, keep_larger());
        peak = capped(largest);
        for (size_t j = first_chunk(); j < count; j += chunk_stride()) {
            chunk x = load(logits + j, count - j, -INFINITY);
            sum += sum_of(exponential(capped(x, count - j) - peak));
            for (unsigned i = 0; i < CHUNK; i++)
                top = x.at[i] == largest ? smaller(top, j + i) : top;
        }
        sum = block_reduce(sum, add());
        top = block_reduce(top, keep_first());
    }

    DEVICE float capped(float logit) const {
        return cap != 0 ? soft_cap(logit, cap) : logit;
    }

    /* Leaves the filler past `left` as it is. */
    DEVICE chunk capped(const chunk &x, size_t left) const {
        return cap != 0 ? make_chunk([&](unsigned i) { return i < left ? soft_cap(x.at[i], cap) : x.at[i]; }) : x;
    }

    DEVICE chunk logits_at(size_t index, size_t left) const {
        return capped(load(logits + index, left, peak), left);
    }

    DEVICE float surprise(int32_t next) const {
        return next < 0 ? 0 : static_cast<float>(log(sum) - (capped(logits[next]) - peak));
    }
};

DEVICE float divergence(const distribution &p, const distribution &q, size_t count) {
    double total = 0;
    for (size_t j = first_chunk(); j < count; j += chunk_stride()) {
        chunk from = p.logits_at(j, count - j) - p.peak, to = q.logits_at(j, count - j) - q.peak;
        total += sum_of(exponential(from) * (from - to));
    }
    return static_cast<float>(block_reduce(total, add()) / p.sum + log(q.sum / p.sum));
}

template <class T> DEVICE void write_gradient(const oq_score_op &op, const distribution &p, const distribution &q) {
    size_t count = op.vocabulary;
    float p_weight = static_cast<float>(op.weight / p.sum), q_weight = static_cast<float>(op.weight / q.sum);
    for (size_t j = first_chunk(); j < count; j += chunk_stride()) {
        chunk logits = q.logits_at(j, count - j);
        chunk gradient =
            exponential(logits - q.peak) * q_weight - exponential(p.logits_at(j, count - j) - p.peak) * p_weight;
        store(as<T>(op.d_logits) + block_index() * count + j, count - j,
              q.cap != 0 ? gradient * soft_cap_slope(logits, q.cap) : gradient);
    }
}

template <class T> DEVICE void write_surprise_gradient(const oq_score_op &op, const distribution &q, int32_t next) {
    size_t count = op.vocabulary;
    float q_weight = next < 0 ? 0 : static_cast<float>(op.weight / q.sum);
    for (size_t j = first_chunk(); j < count; j += chunk_stride()) {
        chunk logits = q.logits_at(j, count - j);
        chunk truth = make_chunk([&](unsigned i) { return j + i == static_cast<size_t>(next) ? op.weight : 0; });
        chunk gradient = exponential(logits - q.peak) * q_weight - truth;
        store(as<T>(op.d_logits) + block_index() * count + j, count - j,
              q.cap != 0 ? gradient * soft_cap_slope(logits, q.cap) : gradient);
    }
}

template <class T> KERNEL score_kernel(oq_score_op op) {
    int32_t next = op.next[block_index()];
    distribution model(op.logits, op.vocabulary, op.cap);
    oq_token_score result = {model.surprise(next), 0, 0, 0};
    if (op.reference_logits) {
        distribution reference(op.reference_logits, op.vocabulary, op.reference_cap);
        result.reference_surprise = reference.surprise(next);
        result.kl = divergence(reference, model, op.vocabulary);
        result.agrees = reference.top == model.top ? 1 : 0;
        if (op.d_logits)
            write_gradient<T>(op, reference, model);
    } else if (op.d_logits) {
        write_surprise_gradient<T>(op, model, next);
    }
    if (threadIdx.x == 0)
        op.scores[block_index()] = result;
}

void score(oq_device *base, const oq_score_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "score", score_kernel<decltype(operand)>, per_row(op->tokens, op->vocabulary), *op);
    });
}

/* Each thread sums a run of the vocabulary. The first then skips whole runs, and then single tokens. */
KERNEL sample_kernel(oq_sample_op op) {
    distribution d(op.logits, op.vocabulary, op.cap);
    size_t run = divide_up(op.vocabulary, blockDim.x), id = 0;
    float *sums = as<float>(shared_block());
    double own = 0, left = op.uniforms[block_index()] * d.sum;
    for (size_t j = threadIdx.x * run; j < smaller((threadIdx.x + 1) * run, op.vocabulary); j++)
        own += expf(d.capped(d.logits[j]) - d.peak);
    sums[threadIdx.x] = static_cast<float>(own);
    __syncthreads(); /* every run is summed */
    if (threadIdx.x != 0)
        return;
    for (; id + run < op.vocabulary && sums[id / run] <= left; id += run)
        left -= sums[id / run];
    for (size_t last = smaller(id + run, op.vocabulary) - 1; id < last; id++) {
        left -= expf(d.capped(d.logits[id]) - d.peak);
        if (left < 0)
            break;
    }
    op.ids[block_index()] = static_cast<int32_t>(id);
}

void sample(oq_device *base, const oq_sample_op *op) {
    launch(cuda(base), "sample", sample_kernel, per_row(op->tokens, op->vocabulary), *op);
}

} // namespace

void install_score(oq_backend *ops) {
    ops->score = score;
    ops->sample = sample;
}

} // namespace oq
