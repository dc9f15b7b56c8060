package index

import (
	"bytes"
	"hash/maphash"
	"iter"

	"github.com/nexusd/nexusd/plugins/recall/internal/words"
)

// vocabulary numbers the stems, in the order of their first spelling. Its maps hold
// 64-bit hashes in place of strings, which halves their memory and gives the
// garbage collector nothing to scan. The seed is random, so no text can be made to collide.
type vocabulary struct {
	seed               maphash.Seed
	byStem, bySpelling map[uint64]uint32
	// spellings has each word as it was written, and a space. A typo is looked for here.
	spellings []byte
}

func newVocabulary() vocabulary {
	return vocabulary{seed: maphash.MakeSeed(), byStem: map[uint64]uint32{}, bySpelling: map[uint64]uint32{}}
}

// add returns the number of a spelling's stem.
func (v *vocabulary) add(spelling []byte) uint32 {
	hash := maphash.Bytes(v.seed, spelling)
	number, known := v.bySpelling[hash]
	if known {
		return number
	}
	stem := maphash.String(v.seed, words.Stem(string(spelling)))
	number, known = v.byStem[stem]
	if !known {
		number = uint32(len(v.byStem))
		v.byStem[stem] = number
	}
	v.bySpelling[hash], v.spellings = number, append(append(v.spellings, spelling...), ' ')
	return number
}

func (v *vocabulary) find(stem string) (number uint32, known bool) {
	number, known = v.byStem[maphash.String(v.seed, stem)]
	return number, known
}

func (v *vocabulary) numberOf(spelling []byte) uint32 {
	return v.bySpelling[maphash.Bytes(v.seed, spelling)]
}

func eachSpelling(spellings []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for rest := spellings; len(rest) > 0; {
			var spelling []byte
			spelling, rest, _ = bytes.Cut(rest, []byte{' '})
			if !yield(spelling) {
				return
			}
		}
	}
}
