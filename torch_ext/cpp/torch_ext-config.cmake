# With CMAKE_PREFIX_PATH from `python -m torch_ext --cmake-prefix-path`, find_package(torch_ext) gives:
#   torch_ext::torch_ext  a target with <torch_ext/load.h>, and torch's headers and libraries;
#   torch_ext_KERNELS     the library of each instruction set, to copy beside the program.
#
# torch's own package is not used, because that of a CUDA build demands a CUDA toolkit.

find_path(torch_ext_TORCH_INCLUDE ATen/Version.h REQUIRED)
find_library(torch_ext_TORCH torch REQUIRED)
find_library(torch_ext_TORCH_CPU torch_cpu REQUIRED)
find_library(torch_ext_C10 c10 REQUIRED)

get_filename_component(torch_ext_FOLDER "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
file(GLOB torch_ext_KERNELS "${torch_ext_FOLDER}/_kernels_*.so")
list(FILTER torch_ext_KERNELS EXCLUDE REGEX "/_kernels_cuda[^/]*$")

if(NOT TARGET torch_ext::torch_ext)
  add_library(torch_ext::torch_ext INTERFACE IMPORTED)
  target_include_directories(
    torch_ext::torch_ext INTERFACE "${CMAKE_CURRENT_LIST_DIR}/include" "${torch_ext_TORCH_INCLUDE}")
  # The program calls nothing in libtorch itself, but a compiled model must find it loaded.
  target_link_libraries(
    torch_ext::torch_ext INTERFACE
    -Wl,--push-state,--no-as-needed "${torch_ext_TORCH}" -Wl,--pop-state
    "${torch_ext_TORCH_CPU}" "${torch_ext_C10}" ${CMAKE_DL_LIBS})
  target_compile_features(torch_ext::torch_ext INTERFACE cxx_std_20)
endif()
