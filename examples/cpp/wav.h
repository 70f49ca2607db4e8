// Reads a WAV file of 16-bit or float32 samples.
#pragma once

#include <cstdint>
#include <cstring>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

struct Recording {
  std::vector<float> samples;  // the mean of the channels
  std::uint32_t rate;
};

inline Recording read_wav(const std::string& path) {
  const auto require = [&](bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(path + " " + otherwise);
  };
  std::ifstream file(path, std::ios::binary);
  require(file.good(), "cannot be opened");
  const std::string data(std::istreambuf_iterator<char>(file), {});
  const auto number = [&](size_t start, int bytes) {
    require(start + bytes <= data.size(), "ends before its samples");
    std::uint32_t value = 0;
    while (bytes--) value = value << 8 | std::uint8_t(data[start + bytes]);
    return value;
  };
  require(data.starts_with("RIFF") && data.find("WAVE", 8) == 8, "is not a WAV file");
  // Where a chunk's content starts, which follows its name and its size.
  const auto find = [&](const char* name) {
    for (size_t start = 20;;) {
      const size_t size = number(start - 4, 4);
      if (data.compare(start - 8, 4, name) == 0) return start;
      start += size + size % 2 + 8;
    }
  };

  constexpr std::uint32_t kInteger = 1, kFloat = 3, kExtensible = 0xfffe;
  const size_t format = find("fmt "), first = find("data");
  const auto kind = number(number(format, 2) == kExtensible ? format + 24 : format, 2);
  const auto channels = number(format + 2, 2), bytes = number(format + 14, 2) / 8;
  require(channels > 0 && (kind == kInteger ? bytes == 2 : kind == kFloat && bytes == 4),
          "must hold 16-bit or float32 samples");
  // A program that writes to a pipe cannot know the size, and puts in about 2 GiB or 4 GiB.
  constexpr size_t kUnknownSize = 0x7fff0000;
  const size_t declared = number(first - 4, 4), present = data.size() - first;
  require(declared <= present || declared >= kUnknownSize, "is truncated");
  const bool is_unset = declared == 0 && 8 + size_t(number(4, 4)) <= first;
  const size_t size = is_unset || declared > present ? present : declared;

  Recording recording{std::vector<float>(size / bytes / channels), number(format + 4, 4)};
  for (size_t i = 0; i < recording.samples.size() * channels; ++i) {
    const std::uint32_t bits = number(first + i * bytes, bytes);
    float value = std::int16_t(bits) / 32768.f;
    if (kind == kFloat) std::memcpy(&value, &bits, sizeof value);
    recording.samples[i / channels] += value / channels;
  }
  return recording;
}
