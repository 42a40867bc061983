// One direction of a link, encrypted and authenticated by libsodium's AEGIS-128L.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tensorfold {

// crypto_aead_aegis128l_encrypt and _decrypt. They are called by address, so that a build needs no libsodium.
struct Aegis {
    using Size = unsigned long long;

    int (*encrypt)(void* out, Size* out_bytes, const void* in, Size in_bytes, const void* associated,
                   Size associated_bytes, const void* unused, const void* nonce, const void* key);
    int (*decrypt)(void* out, Size* out_bytes, void* unused, const void* in, Size in_bytes, const void* associated,
                   Size associated_bytes, const void* nonce, const void* key);
};

// A record's nonce is the count of those before it, which both ends keep. So no nonce repeats, and a record opens
// only in its own place.
class Cipher {
   public:
    static constexpr size_t kKeyBytes = 16, kTagBytes = 32;
    using Key = std::array<std::byte, kKeyBytes>;

    Cipher(Aegis aegis, const Key& key) : aegis_(aegis), key_(key) {}

    // A record is a tag longer than its `bytes`.
    void seal(const void* plain, size_t bytes, std::byte* record) {
        aegis_.encrypt(record, nullptr, plain, bytes, nullptr, 0, nullptr, nonce_, key_.data());
        ++nonce_[0];
    }
    [[nodiscard]] bool open(const std::byte* record, size_t bytes, void* plain) {
        if (aegis_.decrypt(plain, nullptr, nullptr, record, bytes + kTagBytes, nullptr, 0, nonce_, key_.data()) != 0)
            return false;
        ++nonce_[0];
        return true;
    }

   private:
    Aegis aegis_;
    Key key_;
    uint64_t nonce_[2] = {};
};

}  // namespace tensorfold
