// A backend named "nccl". It refuses what NCCL refuses, and gloo carries the rest.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <set>

#include "memory.h"
#include "work.h"

namespace fake_cuda {

using namespace c10d;
using WorkPtr = c10::intrusive_ptr<Work>;

class NcclBackend : public Backend {
 public:
  const std::chrono::milliseconds timeout;

  NcclBackend(c10::intrusive_ptr<Backend> gloo, c10::intrusive_ptr<Store> store, std::chrono::milliseconds timeout)
      : Backend(gloo->getRank(), gloo->getSize()), timeout(timeout), gloo_(gloo), store_(store) {}

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void shutdown() override { queue.drain(); }

  void startCoalescing() override { coalesced_.emplace(); }
  WorkPtr endCoalescing() override {
    return c10::make_intrusive<NcclWork>(*std::exchange(coalesced_, std::nullopt), Tensors());
  }

  WorkPtr barrier(const BarrierOptions&) override {
    auto completion = start("all_reduce_barrier", {}, {}, [](Backend& gloo, Tensors&, Tensors&) { gloo.barrier()->wait(); });
    return c10::make_intrusive<NcclWork>(std::vector{completion}, Tensors(), true);
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    return run("broadcast", tensors, tensors, [root = options.rootRank](Backend& gloo, Tensors& inputs, Tensors&) {
      broadcast_bytes(gloo, inputs[0], root);
    });
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    check_reduction(options.reduceOp, tensors);
    return run("all_reduce", tensors, tensors, [op = options.reduceOp](Backend& gloo, Tensors& inputs, Tensors&) {
      for (auto& input : inputs) reduce_in_place(gloo, input, op);
    });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const ReduceOptions& options) override {
    check_reduction(options.reduceOp, tensors);
    return run("reduce", tensors, tensors, [options](Backend& gloo, Tensors& inputs, Tensors&) {
      reduce_in_place(gloo, gloo.getRank() == options.rootRank ? inputs[0] : inputs[0].clone(), options.reduceOp);
    });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions&) override {
    return run("all_gather", inputs, outputs[0], [](Backend& gloo, Tensors& inputs, Tensors& outputs) {
      gather_rows(gloo, inputs[0], outputs);
    });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const AllgatherOptions&) override {
    for (size_t index = 0; index < inputs.size(); index++) check_multiple(outputs[index], inputs[index]);
    return run("_all_gather_base", inputs, outputs, [](Backend& gloo, Tensors& inputs, Tensors& outputs) {
      for (size_t index = 0; index < inputs.size(); index++) {
        gather_rows(gloo, inputs[index], outputs[index].tensor_split(gloo.getSize()));
      }
    });
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const ReduceScatterOptions& options) override {
    check_reduction(options.reduceOp, outputs);
    return run("reduce_scatter", inputs[0], outputs, [op = options.reduceOp](Backend& gloo, Tensors& inputs, Tensors& outputs) {
      reduce_rows(gloo, inputs, outputs[0], op);
    });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const ReduceScatterOptions& options) override {
    check_reduction(options.reduceOp, outputs);
    for (size_t index = 0; index < inputs.size(); index++) check_multiple(inputs[index], outputs[index]);
    return run("_reduce_scatter_base", inputs, outputs, [op = options.reduceOp](Backend& gloo, Tensors& inputs, Tensors& outputs) {
      for (size_t index = 0; index < inputs.size(); index++) {
        reduce_rows(gloo, inputs[index].tensor_split(gloo.getSize()), outputs[index], op);
      }
    });
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const GatherOptions& options) override {
    auto rows = outputs.empty() ? Tensors() : outputs[0];
    return run("gather", inputs, rows, [root = options.rootRank](Backend& gloo, Tensors& inputs, Tensors& outputs) {
      Tensors sent(gloo.getSize());
      sent[root] = inputs[0];
      exchange_rows(gloo, sent, outputs);
    });
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const ScatterOptions& options) override {
    auto rows = inputs.empty() ? Tensors() : inputs[0];
    return run("scatter", rows, outputs, [root = options.rootRank](Backend& gloo, Tensors& inputs, Tensors& outputs) {
      Tensors received(gloo.getSize());
      received[root] = outputs[0];
      exchange_rows(gloo, inputs, received);
    });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions&) override {
    return run("all_to_all", inputs, outputs, exchange_rows);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes, const AllToAllOptions& options) override {
    auto split = [&](at::Tensor& tensor, std::vector<int64_t>& sizes) {
      return sizes.empty() ? tensor.tensor_split(size_) : tensor.split_with_sizes(sizes);
    };
    Tensors outputs = split(output, output_sizes), inputs = split(input, input_sizes);
    return alltoall(outputs, inputs, options);
  }

  // NCCL ignores tags.
  WorkPtr send(Tensors& tensors, int peer, int) override {
    auto body = [peer](Backend& gloo, Tensors& inputs, Tensors&) { gloo.send(inputs, peer, P2P_TAG)->wait(); };
    return run("send", tensors, {}, body, c10::str("to ", peer));
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    auto body = [peer](Backend& gloo, Tensors&, Tensors& outputs) { gloo.recv(outputs, peer, P2P_TAG)->wait(); };
    return run("recv", {}, tensors, body, c10::str("from ", peer));
  }

 private:
  // The blocking work of one operation, on flat CPU views of its inputs and outputs.
  using Body = std::function<void(Backend& gloo, Tensors& inputs, Tensors& outputs)>;
  static constexpr int P2P_TAG = 0, EXCHANGE_TAG = 1;

  static void broadcast_bytes(Backend& gloo, const at::Tensor& tensor, int64_t root) {
    Tensors bytes{tensor.view(at::kByte)};
    BroadcastOptions options;
    options.rootRank = root;
    gloo.broadcast(bytes, options)->wait();
  }

  static void reduce_in_place(Backend& gloo, const at::Tensor& tensor, ReduceOp op) {
    Tensors tensors{tensor};
    AllreduceOptions options;
    options.reduceOp = op == ReduceOp::AVG ? ReduceOp(ReduceOp::SUM) : op;
    gloo.allreduce(tensors, options)->wait();
    if (op == ReduceOp::AVG) {
      tensor.is_floating_point() ? tensor.div_(gloo.getSize()) : tensor.div_(gloo.getSize(), "trunc");
    }
  }

  static void reduce_rows(Backend& gloo, const Tensors& rows, const at::Tensor& output, ReduceOp op) {
    auto total = at::cat(rows);
    reduce_in_place(gloo, total, op);
    int64_t start = 0;
    for (int rank = 0; rank < gloo.getRank(); rank++) start += rows[rank].numel();
    output.copy_(total.narrow(0, start, output.numel()));
  }

  static void gather_rows(Backend& gloo, const at::Tensor& own, const Tensors& rows) {
    exchange_rows(gloo, Tensors(gloo.getSize(), own.clone()), rows);
  }

  // Send row N of `sent` to rank N, and receive row N of `received` from it. Missing rows are skipped.
  static void exchange_rows(Backend& gloo, const Tensors& sent, const Tensors& received) {
    std::vector<WorkPtr> transfers;
    for (int peer = 0; peer < gloo.getSize(); peer++) {
      auto pick = [&](const Tensors& rows) { return rows.empty() || !rows[peer].defined() ? Tensors() : Tensors{rows[peer]}; };
      Tensors out = pick(sent), in = pick(received);
      if (peer == gloo.getRank()) {
        if (!out.empty()) in[0].copy_(out[0]);
        continue;
      }
      if (!out.empty()) transfers.push_back(gloo.send(out, peer, EXCHANGE_TAG));
      if (!in.empty()) transfers.push_back(gloo.recv(in, peer, EXCHANGE_TAG));
    }
    for (auto& transfer : transfers) transfer->wait();
  }

  void check_multiple(const at::Tensor& whole, const at::Tensor& part) const {
    TORCH_CHECK_VALUE(whole.numel() == part.numel() * size_, "The whole tensor must be world_size times as large as a part");
    TORCH_CHECK_TYPE(whole.dtype() == part.dtype(), "output tensor must have the same type as input tensor");
  }

  static void check_reduction(const ReduceOp& op, const Tensors& tensors) {
    TORCH_CHECK_VALUE(op != ReduceOp::BAND && op != ReduceOp::BOR && op != ReduceOp::BXOR, "Cannot use a bitwise ReduceOp with NCCL");
    TORCH_CHECK_TYPE(op != ReduceOp::AVG || tensors[0].scalar_type() != at::kBool, "Cannot use ReduceOp.AVG with boolean inputs");
  }

  // Check that NCCL takes the tensors, and return them as flat CPU tensors over the same bytes.
  Tensors check_and_flatten(const Tensors& tensors) {
    Tensors flat;
    for (const auto& tensor : tensors) {
      auto dtype = tensor.scalar_type();
      TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      TORCH_CHECK_TYPE(dtype != at::kShort && !c10::isBarebonesUnsignedType(dtype),
                       "Input tensor data type is not supported for NCCL process group: ", dtype);
      claim_card(tensor.get_device());
      c10::InferenceMode ordinary(false);
      flat.push_back(view_on_host(tensor).as_strided({tensor.numel()}, {1}));
    }
    return flat;
  }

  void claim_card(int card) {
    if (cards_.insert(card).second) {
      std::vector<uint8_t> nobody, own{static_cast<uint8_t>(rank_ + 1)};
      TORCH_CHECK(store_->compareSet(c10::str("card ", card), nobody, own) == own,
                  "Duplicate GPU detected: two ranks both on CUDA device ", card);
    }
  }

  static std::vector<std::vector<int64_t>> list_sizes(const Tensors& tensors) {
    std::vector<std::vector<int64_t>> sizes;
    for (const auto& tensor : tensors) sizes.push_back(tensor.sizes().vec());
    return sizes;
  }

  // Start an operation in a thread. It runs after the card's earlier work, and after the previous operation on its
  // channel. All collectives share one channel, and transfers have one for each peer and direction.
  Completion start(const std::string& name, const Tensors& inputs, const Tensors& outputs, Body body,
                   const std::string& channel = "") {
    Tensors flat_inputs = check_and_flatten(inputs), flat_outputs = check_and_flatten(outputs);
    auto has_inputs = std::make_shared<std::promise<void>>();
    std::packaged_task<void()> task([=, gloo = gloo_, timeout = timeout, previous = latest_[channel]]() mutable {
      has_inputs->get_future().wait();
      if (auto earlier = std::exchange(previous, {}); earlier.valid()) earlier.wait();
      // The task lives as long as its record, and must not keep the tensors and the connections for that long.
      auto [backend, in, out] = std::make_tuple(std::move(gloo), std::move(flat_inputs), std::move(flat_outputs));
      try {
        body(*backend, in, out);
      } catch (const std::exception&) {
        // gloo notices at once that a peer is gone, whereas NCCL can wait for it until the timeout.
        if (queue.is_asynchronous) std::this_thread::sleep_for(timeout);
        throw;
      }
    });
    Completion completion = latest_[channel] = task.get_future().share();
    std::thread(std::move(task)).detach();
    queue.submit([has_inputs] { has_inputs->set_value(); });
    collectives_ += channel.empty();
    recorder.add({getGroupUid(), name, collectives_, !channel.empty(), list_sizes(inputs), list_sizes(outputs), completion});
    if (coalesced_) coalesced_->push_back(completion);
    return completion;
  }

  WorkPtr run(const std::string& name, const Tensors& inputs, const Tensors& outputs, Body body,
              const std::string& channel = "") {
    return c10::make_intrusive<NcclWork>(std::vector{start(name, inputs, outputs, body, channel)}, outputs);
  }

  c10::intrusive_ptr<Backend> gloo_;
  c10::intrusive_ptr<Store> store_;
  std::atomic<uint64_t> collectives_{0};
  std::set<int> cards_;
  std::map<std::string, Completion> latest_;
  std::optional<std::vector<Completion>> coalesced_;
};

}  // namespace fake_cuda

namespace c10d {

// DDP's reducer insists on a timer for "cuda".
struct NoTimer : Timer {
  NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)

}  // namespace c10d
