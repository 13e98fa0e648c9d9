// A collective that is under way, and NCCL's flight recorder, which lists the latest ones.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <future>

#include "queue.h"

namespace fake_cuda {

using Tensors = std::vector<at::Tensor>;
using Completion = std::shared_future<void>;

struct Record {
  std::string group, name;
  uint64_t number;
  bool is_p2p;
  std::vector<std::vector<int64_t>> input_sizes, output_sizes;
  Completion completion;

  bool is_retired() const { return completion.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
};

class FlightRecorder {
 public:
  void add(Record record) {
    std::lock_guard lock(mutex_);
    records_.push_back(std::move(record));
    if (records_.size() > 2000) records_.pop_front();
  }
  std::deque<Record> list() {
    std::lock_guard lock(mutex_);
    return records_;
  }

 private:
  std::mutex mutex_;
  std::deque<Record> records_;
};
inline FlightRecorder& recorder = *new FlightRecorder;

// As under NCCL, `wait` makes the card wait, not the host. Only a barrier blocks the host.
class NcclWork : public c10d::Work {
 public:
  NcclWork(std::vector<Completion> completions, Tensors outputs, bool blocks_host = false)
      : completions_(std::move(completions)), outputs_(std::move(outputs)), blocks_host_(blocks_host) {}

  bool wait(std::chrono::milliseconds = {}) override {
    for (const auto& completion : completions_) queue.submit_wait([completion] { completion.get(); });
    if (blocks_host_) queue.synchronize();
    return true;
  }
  bool isCompleted() override {
    return std::ranges::all_of(completions_, [](const Completion& completion) {
      return completion.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::vector<Completion> completions_;
  Tensors outputs_;
  bool blocks_host_;
};

}  // namespace fake_cuda
