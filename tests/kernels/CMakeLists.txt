cmake_minimum_required(VERSION 3.18)
project(kernel_hashes LANGUAGES CXX)
# As the package is built, so that these are the objects that it ships.
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_subdirectory(../../kernels kernels)
add_executable(kernel_hashes kernel_hashes.cpp)
target_compile_options(kernel_hashes PRIVATE -O0)  # it only calls the kernels
target_link_libraries(kernel_hashes PRIVATE kernels -static)
