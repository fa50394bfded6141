// Whether PyTorch must see a call: to trace it, or to record it for a backward pass.
#pragma once

#include "kind.hpp"

namespace rapt::python {

// Goes through the arguments of one call. It asks PyTorch about its state at the first tensor.
class WatcherSearch {
 public:
  // Without `thorough` it may miss a transform of torch.func, whose tensors cannot be read anyway.
  explicit WatcherSearch(bool thorough) : thorough_(thorough) {}

  // Looks into lists, tuples, dicts and a Quantized too.
  bool finds_watcher(nb::handle argument);
  // Once it has, only a tensor that needs a gradient can change the answer.
  [[nodiscard]] bool has_asked() const { return asked_; }

 private:
  template <class Size, class Item>
  bool among(nb::handle items, Size size, Item item);
  bool is_watched(nb::handle tensor, const Autograd& autograd);
  bool looks_inside(nb::handle argument);
  bool is_intercepted(const Autograd& autograd);

  bool thorough_;
  bool asked_ = false;
  bool records_gradients_ = false;
  int depth_ = 0;
};

}  // namespace rapt::python
