// A bounded cache of values that are slow to make, for any number of threads.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

namespace rapt::cuda::cudnn {

template <class Key, class Value>
class RecentCache {
 public:
  // `limit` gives the most entries to keep, at least 1. It is asked before each insertion.
  explicit RecentCache(size_t (*limit)()) : limit_(limit) {}

  // Only threads that want the same key wait for make(). A value lives while anyone holds it.
  template <class Make>
  std::shared_ptr<const Value> get(const Key& key, const Make& make) {
    const std::shared_ptr<Entry> entry = find_or_insert(key);
    const std::lock_guard lock(entry->making);
    std::optional<Value>& value = entry->value;
    return {entry, value ? &*value : &value.emplace(make())};
  }

 private:
  struct Entry {
    explicit Entry(const Key& its_key) : key(its_key) {}
    Key key;
    std::mutex making;
    std::optional<Value> value;
  };
  using Entries = std::list<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> find_or_insert(const Key& key) {
    Entries evicted;  // destroyed once the lock is released
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(entries_.begin(), entries_.end(),
                                    [&key](const auto& entry) { return entry->key == key; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      const size_t limit = limit_();
      while (entries_.size() >= limit) evicted.splice(evicted.end(), entries_, --entries_.end());
      entries_.push_front(std::make_shared<Entry>(key));
    }
    return entries_.front();
  }

  size_t (*limit_)();
  std::mutex mutex_;
  Entries entries_;  // the latest used first
};

}  // namespace rapt::cuda::cudnn
