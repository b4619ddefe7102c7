// The simulated GPU's allocator. Like torch's own, it keeps freed blocks, and a CUDA graph has a private pool of them.

#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>

#include <map>
#include <mutex>

#include "streams.h"

namespace memory {

struct Block {
  int64_t address, size, device, pool, is_active;
};

struct Totals {
  int64_t allocated, reserved, peak, limit = int64_t(16) << 30;
};

constexpr int64_t kGrain = 512;
auto& lock = *new std::recursive_mutex();
auto& blocks = *new std::map<int64_t, Block>();
// By device, pool and size.
auto& idle = *new std::map<std::tuple<int64_t, int64_t, int64_t>, std::set<int64_t>>();
// By stream, the pool that its allocations come from.
auto& pools = *new std::map<int64_t, int64_t>();
Totals totals[kDevices];

void set_active(Block& block, bool is_active) {
  auto& own = totals[block.device];
  own.allocated += (is_active - block.is_active) * block.size;
  own.peak = std::max(own.peak, own.allocated);
  block.is_active = is_active;
  auto& alike = idle[{block.device, block.pool, block.size}];
  is_active ? void(alike.erase(block.address)) : void(alike.insert(block.address));
}

void give_back(void* address) {
  const std::lock_guard guard(lock);
  if (const auto found = blocks.find(int64_t(address)); found != blocks.end()) set_active(found->second, false);
}

void empty_cache() {
  const std::lock_guard guard(lock);
  std::erase_if(blocks, [](const auto& entry) {
    const Block& block = entry.second;
    if (block.is_active || block.pool) return false;
    idle[{block.device, 0, block.size}].erase(block.address);
    totals[block.device].reserved -= block.size;
    free(reinterpret_cast<void*>(block.address));
    return true;
  });
}

c10::DataPtr take(size_t wanted, c10::Device device) {
  if (!wanted) return {nullptr, nullptr, &give_back, device};
  const std::lock_guard guard(lock);
  const int64_t size = (wanted + kGrain - 1) / kGrain * kGrain, pool = pools[streams::current[device.index()]];
  auto& own = totals[device.index()];
  auto& alike = idle[{device.index(), pool, size}];
  if (alike.empty()) {
    if (own.reserved + size > own.limit) empty_cache();
    TORCH_CHECK_WITH(OutOfMemoryError, own.reserved + size <= own.limit, "CUDA out of memory. Tried to allocate ", size);
    const auto address = int64_t(aligned_alloc(kGrain, size));
    set_active(blocks[address] = {address, size, device.index(), pool, false}, false);
    own.reserved += size;
  }
  auto* address = reinterpret_cast<void*>(*alike.begin());
  set_active(blocks[*alike.begin()], true);
  return {address, address, &give_back, device};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return take(size, {c10::kCUDA, streams::device}); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;

}  // namespace memory

extern "C" {

memory::Totals* totals_of(int64_t device) { return &memory::totals[device]; }
void empty_cache() { memory::empty_cache(); }
void allocate_from(int64_t stream, int64_t pool) { memory::pools[stream] = pool; }

int64_t list_blocks(memory::Block* found, int64_t most) {
  const std::lock_guard guard(memory::lock);
  int64_t count = 0;
  for (const auto& [_, block] : memory::blocks)
    if (count++ < most) *found++ = block;
  return count;
}

void set_block(int64_t address, int64_t pool, int64_t is_active) {
  const std::lock_guard guard(memory::lock);
  auto& block = memory::blocks.at(address);
  memory::idle[{block.device, block.pool, block.size}].erase(address);
  block.pool = pool;
  memory::set_active(block, is_active);
}

// The outputs of a replay do not own their memory, until the next recording needs to know when they die.
int64_t owns_memory(c10::StorageImpl* storage) { return storage->data_ptr().get_deleter() == &memory::give_back; }

void set_owns_memory(c10::StorageImpl* storage, int64_t owns) {
  auto& data = storage->_mutable_data_ptr_no_checks();
  void* address = data.get();
  data.release_context();
  data = owns ? c10::DataPtr(address, address, &memory::give_back, data.device()) : c10::DataPtr(address, data.device());
}

void withdraw_storage(c10::StorageImpl* storage, const char* message) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void withdraw_tensor(c10::TensorImpl* tensor, const char* message) {
  tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(message);
}
}
