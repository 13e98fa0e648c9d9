// Host memory that is labelled `cuda:N` and counted, and pinned memory.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include <bit>
#include <map>

#include "queue.h"

namespace fake_cuda {

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MAX_CARDS = 8;
// As in CUDA, each thread has a current card, and starts on card 0.
inline thread_local c10::DeviceIndex current_card = 0;

struct Usage {
  std::atomic<int64_t> allocated{0}, peak{0};
  // The highest use so far, since a caching allocator keeps what it once had.
  std::atomic<int64_t> reserved{0};

  void add(int64_t bytes) {
    int64_t now = allocated += bytes;
    peak = std::max(peak.load(), now);
    reserved = std::max(reserved.load(), now);
  }
};
inline Usage card_usage[MAX_CARDS], pinned_usage;

// Queued work shares the bytes, so they stay valid after the program has freed its tensor.
using Bytes = std::shared_ptr<void>;

inline Bytes allocate_bytes(size_t size) {
  return {size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr, std::free};
}

struct Allocation {
  Bytes bytes;
  int64_t size;
  c10::DeviceIndex card;
};

struct CardAllocator : c10::Allocator {
  static void release(void* context) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    card_usage[allocation->card].add(-allocation->size);
  }
  c10::DataPtr allocate(size_t size) override {
    auto* allocation = new Allocation{allocate_bytes(size), static_cast<int64_t>(size), current_card};
    card_usage[current_card].add(size);
    return {allocation->bytes.get(), allocation, release, c10::Device(CUDA, current_card)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};
inline CardAllocator& card_allocator = *new CardAllocator;

// Like torch's own, this allocator rounds each request up to a power of two.
struct PinnedAllocator : c10::Allocator {
  static inline auto& sizes = *new std::map<const char*, size_t>;
  static inline auto& mutex = *new std::mutex;

  static void release(void* data) {
    std::lock_guard lock(mutex);
    pinned_usage.add(-sizes.extract(static_cast<char*>(data)).mapped());
    std::free(data);
  }
  static bool contains(const void* data) {
    std::lock_guard lock(mutex);
    return sizes.count(static_cast<const char*>(data));
  }
  c10::DataPtr allocate(size_t size) override {
    size = std::bit_ceil(std::max<size_t>(size, 64));
    void* data = std::aligned_alloc(64, size);
    std::lock_guard lock(mutex);
    pinned_usage.add(sizes[static_cast<char*>(data)] = size);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

inline Bytes get_bytes(const c10::Storage& storage) {
  auto* allocation = storage.data_ptr().cast_context<Allocation>(CardAllocator::release);
  return allocation ? allocation->bytes : nullptr;
}

// Return a CPU storage over the bytes of a card's storage.
inline c10::Storage view_on_host(const c10::Storage& storage) {
  auto release = [](void* context) { delete static_cast<Bytes*>(context); };
  c10::DataPtr data(storage.mutable_data(), new Bytes(get_bytes(storage)), release, c10::Device(c10::kCPU));
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true};
}

inline c10::Storage copy_storage(const c10::Storage& storage, c10::Allocator* allocator) {
  c10::Storage copy(c10::Storage::use_byte_size_t(), storage.nbytes(), allocator, true);
  if (copy.nbytes()) {
    std::memcpy(copy.mutable_data(), storage.data(), copy.nbytes());
  }
  return copy;
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  Bytes before = get_bytes(storage);
  size_t kept = std::min(size, storage.nbytes());
  storage.set_data_ptr_noswap(card_allocator.allocate(size));
  storage.set_nbytes(size);
  if (before && kept) {
    queue.submit([before, after = get_bytes(storage), kept] { std::memcpy(after.get(), before.get(), kept); });
  }
}

// Return a tensor over `storage` with the shape, strides and dtype of `like`.
inline at::Tensor make_tensor_like(const at::Tensor& like, c10::Storage storage) {
  auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

inline at::Tensor view_on_host(const at::Tensor& tensor) {
  return make_tensor_like(tensor, view_on_host(tensor.storage()));
}

}  // namespace fake_cuda
