package build

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
)

// digest names a section, an item or a space in storage, in a fixed length.
func digest(parts ...string) string {
	hash := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// keyspace is a source's name, which all of its keys start with.
type keyspace string

func (k keyspace) generation() string    { return string(k) + "/generation" }
func (k keyspace) items() string         { return string(k) + "/item/" }
func (k keyspace) vectors() string       { return string(k) + "/vector/" }
func (k keyspace) rebuilds() string      { return string(k) + "/rebuild/" }
func (k keyspace) item(id string) string { return k.items() + digest(id) }

// generation describes all of a source's stored vectors. Without it they are void.
type generation struct {
	Space     string `json:"space"`
	Dimension int    `json:"dimension"`
	Cursor    uint64 `json:"cursor"`
	UpdatedAt string `json:"updated_at,omitempty"`
}

// record is an item whose vectors are all stored. They have keys of their own, so
// that an item of any size is stored, and resumed, a batch at a time.
type record struct {
	ID       string `json:"id"`
	Sequence uint64 `json:"sequence"`
	Parts    []part `json:"sections"`
}

type part struct {
	Digest string `json:"digest"`
	Offset int    `json:"offset"`
}

const floatSize = 4

func encodeVector(vector []float32) []byte {
	encoded := make([]byte, 0, floatSize*len(vector))
	for _, number := range vector {
		encoded = binary.LittleEndian.AppendUint32(encoded, math.Float32bits(number))
	}
	return encoded
}

func decodeVector(encoded []byte) []float32 {
	vector := make([]float32, len(encoded)/floatSize)
	for i := range vector {
		vector[i] = math.Float32frombits(binary.LittleEndian.Uint32(encoded[floatSize*i:]))
	}
	return vector
}
