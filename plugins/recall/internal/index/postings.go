package index

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"iter"

	"github.com/nexusd/nexusd/plugins/recall/internal/words"
)

// postings lists the documents that have one term, in the order of their numbers.
// Each is three varints (the step from the last number, the weighted count and the
// length of what follows), and then the steps between its positions.
type postings struct {
	Data []byte
	Last uint32
}

func (p *postings) add(doc, count uint32, positions []byte) {
	p.Data = binary.AppendUvarint(p.Data, uint64(doc-p.Last))
	p.Data = binary.AppendUvarint(p.Data, uint64(count))
	p.Data = binary.AppendUvarint(p.Data, uint64(len(positions)))
	p.Data = append(p.Data, positions...)
	p.Last = doc
}

// addPositions takes them in rising order. Those below head count for more.
func (p *postings) addPositions(doc, head uint32, positions []uint32, scratch []byte) []byte {
	var count, last uint32
	scratch = scratch[:0]
	for _, position := range positions {
		count++
		if position < head {
			count += headWeight - 1
		}
		scratch = binary.AppendUvarint(scratch, uint64(position-last))
		last = position
	}
	p.add(doc, count, scratch)
	return scratch
}

// cursor walks a postings list.
type cursor struct {
	rest       []byte
	doc, count uint32
	positions  []byte
}

func (c *cursor) next() bool {
	if len(c.rest) == 0 {
		return false
	}
	step, rest := uvarint(c.rest)
	c.count, rest = uvarint(rest)
	length, rest := uvarint(rest)
	c.doc, c.positions, c.rest = c.doc+step, rest[:length], rest[length:]
	return true
}

func (c *cursor) appendPositions(into []uint32) []uint32 {
	var position, step uint32
	for rest := c.positions; len(rest) > 0; {
		step, rest = uvarint(rest)
		position += step
		into = append(into, position)
	}
	return into
}

func uvarint(data []byte) (uint32, []byte) {
	if data[0] < 0x80 {
		return uint32(data[0]), data[1:]
	}
	value, size := binary.Uvarint(data)
	return uint32(value), data[size:]
}

// pairs returns the positions where second directly follows first. Computing them for each query avoids indexing every
// pair of Chinese characters.
func (ix *Index[T]) pairs(first, second *postings) *postings {
	joined := &postings{}
	a := cursor{rest: first.Data}
	b := cursor{rest: second.Data}
	var left, right []uint32
	var scratch []byte
	for more := a.next() && b.next(); more; {
		switch {
		case a.doc < b.doc:
			more = a.next()
		case a.doc > b.doc:
			more = b.next()
		default:
			left = a.appendPositions(left[:0])
			right = b.appendPositions(right[:0])
			if shared := followed(left, right); len(shared) > 0 {
				scratch = joined.addPositions(a.doc, ix.docs[a.doc].Head, shared, scratch)
			}
			more = a.next() && b.next()
		}
	}
	return joined
}

// followed keeps those of left whose successor is in right.
func followed(left, right []uint32) []uint32 {
	kept := left[:0]
	for _, position := range left {
		for len(right) > 0 && right[0] <= position {
			right = right[1:]
		}
		if len(right) > 0 && right[0] == position+1 {
			kept = append(kept, position)
		}
	}
	return kept
}

// vocabulary numbers the stems, in the order of their first spelling. Its maps hold
// 64-bit hashes in place of strings, which halves their memory and gives the
// garbage collector nothing to scan. The seed is random, so no text can be made to collide.
type vocabulary struct {
	seed               maphash.Seed
	byStem, bySpelling map[uint64]uint32
	terms              []postings // by the number of their stem
	// spellings has each word as it was written, and a space. A typo is looked for here.
	spellings []byte
}

func newVocabulary() vocabulary {
	return vocabulary{seed: maphash.MakeSeed(), byStem: map[uint64]uint32{}, bySpelling: map[uint64]uint32{}}
}

// termOf returns the number of a spelling's stem, which it adds if it is new.
func (v *vocabulary) termOf(spelling []byte) uint32 {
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
		v.terms = append(v.terms, postings{})
	}
	v.bySpelling[hash] = number
	v.spellings = append(append(v.spellings, spelling...), ' ')
	return number
}

// term returns nil for a stem that is unknown.
func (v *vocabulary) term(stem string) *postings {
	if number, known := v.byStem[maphash.String(v.seed, stem)]; known {
		return &v.terms[number]
	}
	return nil
}

func (v *vocabulary) termSpelled(known []byte) *postings {
	return &v.terms[v.bySpelling[maphash.Bytes(v.seed, known)]]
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
