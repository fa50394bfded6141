/* Causal attention through the C ABI. With equal scores, row i is the mean of values 0 to i. */
#include <math.h>
#include <rapt/rapt.h>
#include <stdio.h>

enum { kTokens = 4, kDim = 8 };

static rapt_tensor floats(void* data, const int64_t* shape) {
  return (rapt_tensor){.data = data, .dtype = RAPT_FLOAT32, .ndim = 4, .shape = shape};
}

int main(void) {
  static float q[kTokens][kDim], k[kTokens][kDim], v[kTokens][kDim], out[kTokens][kDim];
  for (int token = 0; token < kTokens; ++token) v[token][0] = (float)token;

  const int64_t shape[] = {1, 1, kTokens, kDim}; /* batch, heads, tokens, head size */
  const rapt_attention_args args = {
      .size = sizeof args,
      .q = floats(q, shape),
      .k = floats(k, shape),
      .v = floats(v, shape),
      .out = floats(out, shape),
      .causal = 1,
  };
  rapt_explanation plan = {.size = sizeof plan};
  if (rapt_explain(&args, &plan) != RAPT_OK || rapt_attention(&args, NULL) != RAPT_OK) {
    fprintf(stderr, "%s\n", rapt_last_error());
    return 1;
  }

  printf("rapt %s ran %s\n", rapt_version(), plan.kernel);
  int wrong = 0;
  for (int token = 0; token < kTokens; ++token) {
    printf("row %d: %g\n", token, out[token][0]);
    wrong += !(fabs(out[token][0] - token / 2.0) < 1e-5);
  }
  return wrong;
}
