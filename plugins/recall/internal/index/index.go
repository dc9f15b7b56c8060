// Package index is an inverted index in memory, with ranked search. docs/internals/ranking.md describes the ranking.
package index

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"hash/maphash"
	"io"
	"iter"
	"slices"

	"github.com/nexusd/nexusd/sdk/words"
)

// Index holds texts by key, each with a T. Any number may read it at a time, or one may change it.
type Index[T any] struct {
	vocabulary
	docs    []document[T] // by number
	numbers map[string]uint32

	// texts and length count the documents that are not empty; waste is what removed ones still take.
	texts, length, waste int
}

type document[T any] struct {
	Key   string // empty once it is removed
	Value T
	// Length counts its positions, of which those below Head are its title's and labels'.
	Length, Head uint32
}

func (d *document[T]) live() bool { return d.Key != "" }

// New returns an empty index.
func New[T any]() *Index[T] {
	return &Index[T]{numbers: map[string]uint32{}, vocabulary: newVocabulary()}
}

// Get returns the value under key.
func (ix *Index[T]) Get(key string) (value T, ok bool) {
	number, ok := ix.numbers[key]
	if ok {
		value = ix.docs[number].Value
	}
	return value, ok
}

// Values yields every value, in no order.
func (ix *Index[T]) Values() iter.Seq[T] {
	return func(yield func(T) bool) {
		for i := range ix.docs {
			if ix.docs[i].live() && !yield(ix.docs[i].Value) {
				return
			}
		}
	}
}

// Draft is a text that Read has prepared for Put.
type Draft[T any] struct {
	doc document[T]
	// Each occurrence is a term's number, above a position.
	occurrences []uint64
	// newWords has the spellings that the index did not have, by their hashes, and inOrder as they first came.
	newWords map[uint64]*newWord
	inOrder  []*newWord
}

type newWord struct {
	spelling  []byte
	stem      uint64
	positions []uint32
}

// Read does most of the work of adding a text, and changes nothing. head is its title and labels. The index must not
// change before the Put.
func (ix *Index[T]) Read(key string, value T, head, body string) *Draft[T] {
	const typicalWord = 6
	d := &Draft[T]{occurrences: make([]uint64, 0, (len(head)+len(body))/typicalWord), newWords: map[uint64]*newWord{}}
	read := func(text string, base uint32) (end uint32) {
		end = base
		for token := range words.Tokens(text) {
			position := base + uint32(token.Position)
			hash := maphash.Bytes(ix.seed, token.Text)
			if term, known := ix.bySpelling[hash]; known {
				d.occurrences = append(d.occurrences, uint64(term)<<32|uint64(position))
			} else if word := d.newWords[hash]; word != nil {
				word.positions = append(word.positions, position)
			} else {
				word = &newWord{bytes.Clone(token.Text), ix.stemOf(token.Text), []uint32{position}}
				d.newWords[hash], d.inOrder = word, append(d.inOrder, word)
			}
			end = max(end, position+1)
		}
		return end
	}
	d.doc = document[T]{Key: key, Value: value, Head: read(head, 0)}
	if d.doc.Head > 0 {
		d.doc.Head++ // so that no pair spans head and body
	}
	d.doc.Length = read(body, d.doc.Head)
	slices.Sort(d.occurrences)
	return d
}

// Put adds or replaces texts.
func (ix *Index[T]) Put(drafts ...*Draft[T]) {
	var positions []uint32
	var scratch []byte
	for _, d := range drafts {
		ix.remove(d.doc.Key)
		occurrences := ix.withNewWords(d)
		for i, occurrence := range occurrences {
			positions = append(positions, uint32(occurrence))
			if i+1 == len(occurrences) || occurrences[i+1]>>32 != occurrence>>32 {
				scratch = ix.terms[occurrence>>32].addPositions(uint32(len(ix.docs)), d.doc.Head, positions, scratch)
				positions = positions[:0]
			}
		}
		ix.append(d.doc)
	}
	ix.limitWaste() // last, since it gives the terms other numbers
}

// withNewWords gives a draft's new words their terms, and returns all of its occurrences in order.
func (ix *Index[T]) withNewWords(d *Draft[T]) []uint64 {
	var added []uint64
	for _, word := range d.inOrder {
		term := uint64(ix.termWithStem(word.spelling, word.stem))
		for _, position := range word.positions {
			added = append(added, term<<32|uint64(position))
		}
	}
	slices.Sort(added)
	all := append(d.occurrences, added...) //nolint:gocritic // the draft is not used again
	for old, next := len(d.occurrences), len(added); next > 0; {
		if old > 0 && all[old-1] > added[next-1] {
			all[old+next-1], old = all[old-1], old-1
		} else {
			all[old+next-1], next = added[next-1], next-1
		}
	}
	return all
}

func (ix *Index[T]) append(doc document[T]) {
	if doc.live() {
		ix.numbers[doc.Key] = uint32(len(ix.docs))
		ix.texts += min(int(doc.Length), 1)
		ix.length += int(doc.Length)
	} else {
		ix.waste += int(doc.Length) + 1
	}
	ix.docs = append(ix.docs, doc)
}

// Remove drops a key, if it is there.
func (ix *Index[T]) Remove(key string) {
	ix.remove(key)
	ix.limitWaste()
}

func (ix *Index[T]) remove(key string) {
	number, ok := ix.numbers[key]
	if !ok {
		return
	}
	doc := &ix.docs[number]
	ix.texts -= min(int(doc.Length), 1)
	ix.length -= int(doc.Length)
	ix.waste += int(doc.Length) + 1
	*doc = document[T]{Length: doc.Length, Head: doc.Head}
	delete(ix.numbers, key)
}

func (ix *Index[T]) limitWaste() {
	if ix.waste > (ix.length+len(ix.numbers))/4 {
		ix.Compact()
	}
}

// Compact drops all that removed texts left behind.
func (ix *Index[T]) Compact() {
	old := *ix
	*ix = *New[T]()
	renumbered := make([]uint32, len(old.docs))
	for number, doc := range old.docs {
		renumbered[number] = uint32(len(ix.docs))
		if doc.live() {
			ix.append(doc)
		}
	}
	for i := range old.terms {
		c := cursor{rest: old.terms[i].Data}
		for old.terms[i] = (postings{}); c.next(); {
			if old.docs[c.doc].live() {
				old.terms[i].add(renumbered[c.doc], c.count, c.positions)
			}
		}
	}
	for spelling := range eachSpelling(old.spellings) {
		if term := old.termSpelled(spelling); term.Data != nil {
			number := ix.termOf(spelling)
			ix.terms[number] = *term
		}
	}
}

// frequency counts the documents that have a term.
func (ix *Index[T]) frequency(term *postings) (documents int) {
	if term == nil {
		return 0
	}
	for c := (cursor{rest: term.Data}); c.next(); {
		if ix.docs[c.doc].live() {
			documents++
		}
	}
	return documents
}

// Texts counts the documents that have a word.
func (ix *Index[T]) Texts() int { return ix.texts }

// snapshotHead comes first. Documents and terms follow one by one, so
// that neither end holds a second copy of the index.
type snapshotHead struct {
	Format    string
	Docs      int
	Spellings []byte
}

// Save writes the index. format names the version of the code, whose rules it follows.
func (ix *Index[T]) Save(w io.Writer, format string) error {
	// gzip is here for its checksum.
	checked, _ := gzip.NewWriterLevel(w, gzip.NoCompression) // the level is valid
	encoder := gob.NewEncoder(checked)
	err := encoder.Encode(snapshotHead{format, len(ix.docs), ix.spellings})
	for i := 0; err == nil && i < len(ix.docs); i++ {
		err = encoder.Encode(&ix.docs[i])
	}
	for i := 0; err == nil && i < len(ix.terms); i++ {
		err = encoder.Encode(ix.terms[i])
	}
	return cmp.Or(err, checked.Close())
}

// Load reads what Save wrote, and refuses it if it is damaged or of another format.
func Load[T any](r io.Reader, format string) (*Index[T], error) {
	checked, err := gzip.NewReader(r)
	if err != nil {
		return nil, err
	}
	decoder := gob.NewDecoder(checked)
	ix := New[T]()
	var head snapshotHead
	if err = decoder.Decode(&head); err == nil && head.Format != format {
		err = errors.New("it is of another version")
	}
	for err == nil && len(ix.docs) < head.Docs {
		var doc document[T]
		err = decoder.Decode(&doc)
		ix.append(doc)
	}
	for spelling := range eachSpelling(head.Spellings) {
		ix.termOf(spelling)
	}
	for i := 0; err == nil && i < len(ix.terms); i++ {
		err = decoder.Decode(&ix.terms[i])
	}
	if err != nil {
		return nil, err
	}
	// gzip compares its checksum at the end.
	if _, err := io.ReadFull(checked, make([]byte, 1)); !errors.Is(err, io.EOF) {
		return nil, cmp.Or(err, errors.New("it goes on past its end"))
	}
	return ix, nil
}

// postings lists the documents that have one term, in the order of their numbers. Each is three varints (the step from
// the last number, the weighted count and the length of what follows), and then the steps between its positions.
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
	return v.termWithStem(spelling, v.stemOf(spelling))
}

func (v *vocabulary) stemOf(spelling []byte) uint64 {
	return maphash.String(v.seed, words.Stem(string(spelling)))
}

func (v *vocabulary) termWithStem(spelling []byte, stem uint64) uint32 {
	hash := maphash.Bytes(v.seed, spelling)
	number, known := v.bySpelling[hash]
	if known {
		return number
	}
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
