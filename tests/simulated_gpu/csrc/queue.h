// The card's queue of work. All cards and streams of a process share it.
//
// By default it stays empty, because all work is done at once. With FAKE_NCCL_ASYNC=1, waiting for a collective is left
// to a thread, and later work lines up behind it. The program then runs on until its next host sync, as on a card.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace fake_cuda {

// Call a function that may block, and let other Python threads run meanwhile.
inline void call_without_gil(const std::function<void()>& function) {
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() && PyGILState_Check()) {
    released.emplace();
  }
  function();
}

class WorkQueue {
 public:
  using Task = std::function<void()>;
  const bool is_asynchronous = std::getenv("FAKE_NCCL_ASYNC") != nullptr;
  std::atomic<int64_t> host_syncs{0};
  // How many tasks have been queued, and how many of them have run. An event is a place in that order.
  std::atomic<int64_t> queued{0}, finished{0};

  bool is_idle() {
    std::lock_guard lock(mutex_);
    return tasks_.empty();
  }

  // Run a task after all earlier ones.
  void submit(Task task) { is_idle() ? task() : push(std::move(task)); }

  // Run a task that waits for other ranks.
  void submit_wait(Task task) { is_asynchronous ? push(std::move(task)) : call_without_gil(task); }

  // Wait for all tasks, and raise the error of any that has failed.
  void drain() {
    std::exception_ptr error;
    call_without_gil([&] {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return tasks_.empty(); });
      std::swap(error, error_);
    });
    if (error) {
      std::rethrow_exception(error);
    }
  }

  // Drain the queue where a real card would make the host wait, and count that.
  void synchronize() {
    host_syncs++;
    drain();
  }

 private:
  void push(Task task) {
    std::call_once(started_, [this] { std::thread([this] { work(); }).detach(); });
    std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    queued++;
    changed_.notify_all();
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      Task task = std::move(tasks_.front());  // Its place stays in the queue until it has run.
      std::exception_ptr error;
      lock.unlock();
      try {
        task();
      } catch (...) {
        error = std::current_exception();
      }
      task = nullptr;
      lock.lock();
      error_ = error_ ? error_ : error;
      tasks_.pop_front();
      finished++;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::once_flag started_;
  std::deque<Task> tasks_;
  std::exception_ptr error_;
};

// The globals of the simulator are never destroyed, because threads and tensors outlive static destructors.
inline WorkQueue& queue = *new WorkQueue;

}  // namespace fake_cuda
