// Every operator on a card: check the devices as CUDA does, and run the CPU's kernel on the same bytes.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device.h"

namespace fake_cuda {

using at::Tensor;
using Values = torch::jit::Stack;

// Return `value` with `function` applied to each of its tensors.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  auto apply = [&](const Tensor& tensor) { return tensor.defined() ? function(tensor) : tensor; };
  if (value.isTensor()) {
    return apply(value.toTensor());
  }
  if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const auto& tensor : value.toTensorVector()) list.push_back(apply(tensor));
    return list;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> list;
    for (const auto& tensor : value.toOptionalTensorVector()) list.push_back(tensor ? apply(*tensor) : tensor);
    return list;
  }
  return value;
}

inline std::vector<Tensor> list_tensors(const Values& values) {
  std::vector<Tensor> tensors;
  for (const auto& value : values) map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// Return the card that an operator runs on. CPU scalars and CPU indices may take part, and copies may cross devices.
inline c10::Device check_devices(const c10::FunctionSchema& schema, const Values& arguments) {
  std::optional<c10::Device> card;
  std::string stray;
  for (size_t index = 0; index < arguments.size(); index++) {
    const auto& [value, argument] = std::tie(arguments[index], schema.arguments()[index]);
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    for (const auto& tensor : list_tensors({value})) {
      bool is_scalar = value.isTensor() && tensor.dim() == 0 && !is_written;
      if (tensor.is_cuda() ? card && *card != tensor.device() : !(is_scalar || value.isOptionalTensorList())) {
        stray = argument.name() + " is on " + tensor.device().str();
      } else if (tensor.is_cuda()) {
        card = tensor.device();
      }
    }
    if (!card && value.isDevice() && value.toDevice().is_cuda()) {
      card = add_index(value.toDevice());
    }
  }
  auto device = card.value_or(c10::Device(CUDA, current_card));
  TORCH_CHECK(stray.empty() || schema.name() == "aten::copy_", "Expected all tensors to be on the same device, but ",
              stray, " and others on ", device, " (in ", schema.name(), ")");
  return device;
}

// Return whether the host has to wait for the card, because it needs a value or the size of the result.
inline bool needs_host_sync(const c10::OperatorHandle& op, const Values& arguments) {
  if (op.schema().name() == "aten::copy_") {
    return arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda() && !arguments[2].toBool();
  }
  if (op.schema().name() == "aten::index") {
    auto indices = list_tensors({arguments[1]});
    return std::ranges::any_of(indices, [](const Tensor& index) { return index.scalar_type() == at::kBool; });
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// One call of a CPU kernel, in which a twin on the host stands for each tensor on the card.
class HostCall {
 public:
  enum Mode {
    NOW,    // The twins share the card's bytes.
    TRIAL,  // The twins are copies. The call only shows the shapes of the results.
    LATER,  // As NOW, and CPU tensors are copied, because the program may change them before the call.
  };

  HostCall(const c10::OperatorHandle& op, const Values& arguments, Mode mode, const at::Generator& generator) : op_(op) {
    for (size_t index = 0; index < arguments.size(); index++) {
      const auto& value = arguments[index];
      if (value.isDevice()) {
        values_.emplace_back(c10::Device(c10::kCPU));
      } else if (value.isNone() && op.schema().arguments()[index].name() == "generator") {
        values_.emplace_back(generator);
      } else {
        values_.push_back(map_tensors(value, [&](const Tensor& tensor) { return make_twin(tensor, mode); }));
      }
    }
  }

  // Return the kernel as a function that holds no tensor of the program's.
  std::function<Values()> bind() const {
    return [op = op_, arguments = values_] {
      c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset);
      Values stack = arguments;
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
      return stack;
    };
  }

  // Run the kernel, and return its results on the card.
  Values run() {
    Values results = bind()();
    for (const auto& [tensor, twin] : twins_) follow_resize(tensor, twin);
    for (auto& result : results) result = map_tensors(result, [&](const Tensor& tensor) { return move_to_card(tensor); });
    return results;
  }

 private:
  Tensor make_twin(const Tensor& tensor, Mode mode) {
    if (!tensor.is_cuda()) {
      return mode == LATER && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.detach().clone() : tensor;
    }
    for (const auto& [known, twin] : twins_) {
      if (known.is_same(tensor)) return twin;
    }
    auto& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = mode == TRIAL ? copy_storage(tensor.storage(), c10::GetCPUAllocator()) : view_on_host(tensor.storage());
    }
    is_trial_ = mode == TRIAL;
    return twins_.emplace_back(tensor, make_tensor_like(tensor, storage)).second;
  }

  // Repeat what `resize_` or `out=` has done to a twin.
  void follow_resize(const Tensor& tensor, const Tensor& twin) const {
    if (size_t size = twin.storage().nbytes(); size > tensor.storage().nbytes()) {
      resize_storage(tensor.storage(), size);
      if (!is_trial_) std::memcpy(tensor.storage().mutable_data(), twin.storage().data(), size);
    }
    if (twin.sizes() != tensor.sizes() || twin.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    }
  }

  Tensor move_to_card(const Tensor& result) const {
    for (const auto& [tensor, twin] : twins_) {
      if (twin.is_same(result)) return tensor;
    }
    if (op_.schema().name() == "aten::copy_") return result;
    for (const auto& [tensor, twin] : twins_) {
      if (twin.is_alias_of(result)) return make_tensor_like(result, tensor.storage());
    }
    return make_tensor_like(result, copy_storage(result.storage(), &card_allocator));
  }

  c10::OperatorHandle op_;
  Values values_;
  std::vector<std::pair<Tensor, Tensor>> twins_;
  std::map<c10::StorageImpl*, c10::Storage> storages_;
  bool is_trial_ = false;
};

// Return results of the right shapes at once, and queue the work that gives them their values.
inline Values run_later(const c10::OperatorHandle& op, const Values& arguments, at::Generator& generator) {
  auto before = op.hasTag(at::Tag::nondeterministic_seeded) ? generator.clone() : generator;
  Values results = HostCall(op, arguments, HostCall::TRIAL, generator).run();
  std::vector<Tensor> targets;
  for (const auto& result : list_tensors(results)) targets.push_back(view_on_host(result));
  queue.submit([kernel = HostCall(op, arguments, HostCall::LATER, before).bind(), targets] {
    auto values = list_tensors(kernel());
    for (size_t index = 0; index < targets.size(); index++) {
      const auto &from = values[index].storage(), &to = targets[index].storage();
      if (from.data() != to.data() && to.nbytes()) std::memcpy(to.mutable_data(), from.data(), to.nbytes());
    }
  });
  return results;
}

inline Values run_operator(const c10::OperatorHandle& op, const Values& arguments) {
  const auto& schema = op.schema();
  c10::DeviceGuard guard(check_devices(schema, arguments));
  auto& generator = get_generator(current_card);
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  bool is_view = alias && !alias->isWrite();
  if (needs_host_sync(op, arguments)) {
    queue.synchronize();
  } else if (schema.name() == "aten::copy_" && !arguments[0].toTensor().is_cuda()) {
    queue.drain();
  } else if (std::ranges::any_of(arguments, &c10::IValue::isGenerator)) {
    queue.drain();  // A trial would move the program's generator on.
  } else if (!is_view && !queue.is_idle()) {
    try {
      return run_later(op, arguments, generator);
    } catch (const std::exception&) {
      queue.drain();  // The trial may only have failed on values that are not there yet, such as indices.
    }
  }
  return HostCall(op, arguments, HostCall::NOW, generator).run();
}

inline void run_boxed(const c10::OperatorHandle& op, Values* stack) {
  for (auto& result : run_operator(op, torch::jit::pop(*stack, op.schema().arguments().size()))) {
    stack->push_back(std::move(result));
  }
}

// The operators below handle storage themselves, and have no work for a CPU kernel.

inline Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<c10::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &card_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &card_allocator, keys, c10::dtype_or_default(dtype));
}

inline Tensor& set_view(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return self;
}

inline Tensor& set_storage(Tensor& self, c10::Storage storage) {
  int64_t length = storage.nbytes() / self.element_size();
  return set_view(self, storage, 0, {length}, {});
}

inline Tensor& set_tensor(Tensor& self, const Tensor& source) {
  return set_view(self, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

inline void record_stream(Tensor&, c10::Stream) {}

// The CPU's kernel takes no generator, and would draw from the CPU's.
inline std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double probability, std::optional<bool> train) {
  double kept = train.value_or(true) ? 1 - probability : 1;
  auto mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_boxed>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", record_stream);
  library.impl("native_dropout", native_dropout);
  // These are composite operators that would look for a CUDA kernel by themselves, and never reach the fallback.
  for (auto* name : {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_boxed>());
  }
}

}  // namespace fake_cuda
