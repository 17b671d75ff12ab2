// Operations on contiguous fp32 activations. This file follows weights.metal.
//
// An elementwise kernel has a thread for each result. A row-wise one has a simdgroup for each row: a lane chains
// every 32nd value, and simd_sum adds the lanes. Grids are rounded up, so each kernel tests its bounds.

inline float logistic(float x) { return 1.0f / (1.0f + precise::exp(-x)); }

inline float sum_of_squares(device const float* x, uint n, uint lane) {
  float sum = 0.0f;
  for (uint i = lane; i < n; i += LANES) sum = fma(x[i], x[i], sum);
  return simd_sum(sum);
}

// Proves that the work queued before it ran; see metal.py.
kernel void count_one(device uint* counter, POSITION) {
  if (at.x == 0) counter[0] += 1u;
}

kernel void sigmoid(device float* out, device const float* x, constant long& count, POSITION) {
  if (at.x < count) out[at.x] = logistic(x[at.x]);
}

kernel void situ(device float* out, device const float* gate, device const float* up, constant long& count,
                 constant float& beta, constant float& linear_beta, POSITION) {
  if (at.x >= count) return;
  const float g = gate[at.x], u = up[at.x];
  out[at.x] = beta * precise::tanh(g / beta) * logistic(g) * (linear_beta * precise::tanh(u / linear_beta));
}

kernel void weighted_sum(device float* out, device const float* weights, device const float* vectors,
                         constant long& n, constant long& dim, POSITION) {
  if (at.x >= dim) return;
  const long token = at.y;
  float sum = 0.0f;
  for (long i = token * n; i < (token + 1) * n; i++) sum = fma(weights[i], vectors[i * dim + at.x], sum);
  out[token * dim + at.x] = sum;
}

kernel void conv(device float* out, device const float* x, device const float* weight, constant long& width,
                 constant long& channels, POSITION) {
  if (at.x >= channels) return;
  const long here = at.y * channels + at.x;
  float sum = 0.0f;
  for (long j = 0; j < width; j++) sum = fma(weight[at.x * width + j], x[here + j * channels], sum);
  out[here] = sum * logistic(sum);
}

kernel void row_sum(device float* out, device const float* x, constant long& rows, constant long& n, POSITION) {
  const long row = at.x / LANES;
  if (row >= rows) return;
  device const float* values = x + row * n;
  float sum = 0.0f;
  for (uint i = lane; i < uint(n); i += LANES) sum += values[i];
  sum = simd_sum(sum);
  if (lane == 0) out[row] = sum;
}

kernel void rms_norm(device float* out, device const float* x, device const float* weight, constant long& rows,
                     constant long& n, constant float& eps, POSITION) {
  const long row = at.x / LANES;
  if (row >= rows) return;
  device const float* values = x + row * n;
  device float* results = out + row * n;
  const float inverse = 1.0f / precise::sqrt(sum_of_squares(values, uint(n), lane) / float(n) + eps);
  for (uint i = lane; i < uint(n); i += LANES) results[i] = weight[i] * (values[i] * inverse);
}

// Row r sees its first `seen + (first_row + r) / heads` values, at most n; the rest of its results are 0.
kernel void softmax(device float* out, device const float* x, constant long& rows, constant long& n,
                    constant long& seen, constant long& first_row, constant long& heads, constant float& scale,
                    POSITION) {
  const long row = at.x / LANES;
  if (row >= rows) return;
  const uint visible = min(uint(n), uint(seen) + uint(first_row + row) / uint(heads));
  device const float* values = x + row * n;
  device float* results = out + row * n;
  float top = -INFINITY, sum = 0.0f;
  for (uint i = lane; i < visible; i += LANES) top = max(top, values[i] * scale);
  top = simd_max(top);
  for (uint i = lane; i < visible; i += LANES) {
    const float weight = precise::exp(values[i] * scale - top);
    results[i] = weight;
    sum += weight;
  }
  sum = simd_sum(sum);
  for (uint i = lane; i < uint(n); i += LANES) results[i] = i < visible ? results[i] / sum : 0.0f;
}

// For each token and head, `prepared` gets three rows of `dim`: the normalised q, the normalised k and the decay.
kernel void kda_inputs(device float* prepared, device const float* q, device const float* k, device const float* g,
                       device const float* a_log, device const float* dt_bias, constant long& rows,
                       constant long& heads, constant long& dim, constant float& lower_bound, POSITION) {
  const long row = at.x / LANES;
  if (row >= rows) return;
  const uint n = uint(dim), head = uint(row) % uint(heads);
  const long start = row * dim;
  const float q_scale = 1.0f / precise::sqrt(sum_of_squares(q + start, n, lane) + 1e-6f) / precise::sqrt(float(n));
  const float k_scale = 1.0f / precise::sqrt(sum_of_squares(k + start, n, lane) + 1e-6f);
  const float rate = precise::exp(a_log[head]);
  device float* results = prepared + 3 * start;
  for (uint i = lane; i < n; i += LANES) {
    results[i] = q[start + i] * q_scale;
    results[n + i] = k[start + i] * k_scale;
    results[2 * n + i] = precise::exp(lower_bound * logistic(rate * (g[start + i] + dt_bias[head * n + i])));
  }
}

// A simdgroup keeps one row of one head's state in registers, through all the tokens.
kernel void kda(device float* out, device float* new_state, device const float* state, device const float* prepared,
                device const float* v, device const float* beta, constant long& tokens, constant long& heads,
                constant long& dim, POSITION) {
  const uint n = uint(dim), value = at.x / LANES, head = at.y;
  if (value >= n) return;
  const long state_row = (head * dim + value) * dim;
  float s[KEY_SLOTS] = {};
  UNROLL for (uint slot = 0; slot < KEY_SLOTS; slot++) {
    if (slot * LANES + lane < n) s[slot] = state[state_row + slot * LANES + lane];
  }
  for (long row = head; row < tokens * heads; row += heads) {
    device const float* q = prepared + 3 * row * dim;
    device const float* k = q + n;
    device const float* decay = k + n;
    float recalled = 0.0f, result = 0.0f;
    UNROLL for (uint slot = 0; slot < KEY_SLOTS; slot++) {
      const uint key = slot * LANES + lane;
      if (key < n) {
        s[slot] *= decay[key];
        recalled = fma(s[slot], k[key], recalled);
      }
    }
    const float change = logistic(beta[row]) * (v[row * dim + value] - simd_sum(recalled));
    UNROLL for (uint slot = 0; slot < KEY_SLOTS; slot++) {
      const uint key = slot * LANES + lane;
      if (key < n) {
        s[slot] = fma(change, k[key], s[slot]);
        result = fma(s[slot], q[key], result);
      }
    }
    result = simd_sum(result);
    if (lane == 0) out[row * dim + value] = result;
  }
  UNROLL for (uint slot = 0; slot < KEY_SLOTS; slot++) {
    if (slot * LANES + lane < n) new_state[state_row + slot * LANES + lane] = s[slot];
  }
}
