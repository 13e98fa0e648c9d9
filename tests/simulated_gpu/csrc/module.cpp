// The Python module `fake_cuda_core`. The parts are headers of one file, so that torch's headers are compiled only once.
#include <pybind11/chrono.h>

#include "nccl.h"
#include "operators.h"

namespace py = pybind11;
using namespace fake_cuda;

PYBIND11_MODULE(fake_cuda_core, module) {
  c10::SetAllocator(CUDA, &card_allocator);

  module.def("get_device", [] { return static_cast<int>(current_card); });
  module.def("set_device", [](int card) { current_card = card; });
  module.def("get_generator", [](int card) { return get_generator(card); });

  module.def("synchronize", [] { queue.synchronize(); });
  module.def("count_queued", [] { return queue.queued.load(); });
  module.def("count_finished", [] { return queue.finished.load(); });
  module.def("count_host_syncs", [] { return queue.host_syncs.load(); });

  py::class_<Usage>(module, "Usage")
      .def_property_readonly("allocated", [](Usage& usage) { return usage.allocated.load(); })
      .def_property_readonly("peak", [](Usage& usage) { return usage.peak.load(); })
      .def_property_readonly("reserved", [](Usage& usage) { return usage.reserved.load(); })
      .def("reset_peak", [](Usage& usage) { usage.peak = usage.allocated.load(); });
  module.def("get_card_usage", [](int card) { return &card_usage[card]; }, py::return_value_policy::reference);
  module.def("get_pinned_usage", [] { return &pinned_usage; }, py::return_value_policy::reference);
  module.def("resize_storage_of", [](const Tensor& tensor, size_t size) { resize_storage(tensor.storage(), size); });

  using BackendPtr = c10::intrusive_ptr<Backend>;
  module.def("make_nccl", [](BackendPtr gloo, c10::intrusive_ptr<Store> store, std::chrono::milliseconds timeout) {
    return BackendPtr(c10::make_intrusive<NcclBackend>(gloo, store, timeout));
  });
  module.def("get_timeout", [](BackendPtr backend) { return dynamic_cast<NcclBackend&>(*backend).timeout; });

  py::class_<Record>(module, "Record")
      .def_readonly("group", &Record::group)
      .def_readonly("name", &Record::name)
      .def_readonly("number", &Record::number)
      .def_readonly("is_p2p", &Record::is_p2p)
      .def_readonly("input_sizes", &Record::input_sizes)
      .def_readonly("output_sizes", &Record::output_sizes)
      .def_property_readonly("is_retired", &Record::is_retired);
  module.def("list_records", [] { return recorder.list(); });
}
