cmake_minimum_required(VERSION 3.18)
project(stream_wav CXX)

find_package(torch_ext REQUIRED)

add_executable(stream_wav stream_wav.cpp)
target_link_libraries(stream_wav PRIVATE torch_ext::torch_ext)

# All of them go along, and the machine that runs the program picks one.
file(COPY ${torch_ext_KERNELS} DESTINATION "${CMAKE_BINARY_DIR}/kernels")
