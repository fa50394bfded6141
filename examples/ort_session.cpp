// Runs an Attention node on rapt, in ONNX Runtime. The argument is the path of librapt_ort.so.
#include <onnxruntime_cxx_api.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <vector>

namespace {

constexpr std::array<int64_t, 4> kShape = {1, 1, 4, 1};

void add_rapt(Ort::Env& env, Ort::SessionOptions& options, const char* library) {
  env.RegisterExecutionProviderLibrary("rapt", library);
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() != std::string("RaptExecutionProvider")) continue;
    const std::unordered_map<std::string, std::string> provider_options = {{"log_kernels", "1"}};
    options.AppendExecutionProvider_V2(env, {device}, provider_options);
  }
}

std::vector<Ort::ValueInfo> declare(std::initializer_list<const char*> names) {
  const Ort::TensorTypeAndShapeInfo tensor(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                           {kShape.begin(), kShape.end()});
  const Ort::TypeInfo type = Ort::TypeInfo::CreateTensorInfo(tensor.GetConst());
  std::vector<Ort::ValueInfo> values;
  for (const char* name : names) values.emplace_back(name, type.GetConst());
  return values;
}

// In place of a model from a file.
Ort::Model causal_attention() {
  const int64_t on = 1;
  std::vector<Ort::OpAttr> attributes;
  attributes.emplace_back("is_causal", &on, 1, ORT_OP_ATTR_INT);
  Ort::Node node("Attention", "", "attention", {"zeros", "zeros", "v"}, {"y"}, attributes);
  std::vector<Ort::ValueInfo> inputs = declare({"zeros", "v"});
  std::vector<Ort::ValueInfo> outputs = declare({"y"});
  Ort::Graph graph;
  graph.SetInputs(inputs);
  graph.SetOutputs(outputs);
  graph.AddNode(node);
  Ort::Model model({{"", 23}});
  model.AddGraph(graph);
  return model;
}

bool gives_running_mean(Ort::Session& session) {
  std::array<float, 4> zeros{};
  std::array<float, 4> v = {2, 4, 6, 8};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const std::array inputs = {
      Ort::Value::CreateTensor(memory, zeros.data(), zeros.size(), kShape.data(), kShape.size()),
      Ort::Value::CreateTensor(memory, v.data(), v.size(), kShape.data(), kShape.size())};
  const std::array input_names = {"zeros", "v"};
  const char* output_name = "y";
  const std::vector<Ort::Value> outputs = session.Run(
      Ort::RunOptions{}, input_names.data(), inputs.data(), inputs.size(), &output_name, 1);
  const auto* y = outputs[0].GetTensorData<float>();
  for (int i = 0; i < 4; ++i) {
    if (!(std::abs(y[i] - static_cast<float>(2 + i)) < 1e-5F)) return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: ort_session PATH/librapt_ort.so");
  Ort::Env env;
  Ort::SessionOptions options;
  add_rapt(env, options, argv[1]);
  Ort::Session session(env, causal_attention(), options);
  if (!gives_running_mean(session)) throw std::runtime_error("the result is wrong");
  std::puts("equal scores gave the running mean of the values");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
