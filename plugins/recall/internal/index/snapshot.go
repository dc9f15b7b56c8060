package index

import (
	"cmp"
	"compress/gzip"
	"encoding/gob"
	"errors"
	"io"
)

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
	checked, err := gzip.NewWriterLevel(w, gzip.NoCompression)
	if err != nil {
		return err
	}
	encoder := gob.NewEncoder(checked)
	write := func(value any) {
		if err == nil {
			err = encoder.Encode(value)
		}
	}
	write(snapshotHead{format, len(ix.docs), ix.vocabulary.spellings})
	for i := range ix.docs {
		write(&ix.docs[i])
	}
	for _, term := range ix.terms {
		write(term)
	}
	return cmp.Or(err, checked.Close())
}

// Load reads what Save wrote, and refuses it if it is damaged or of another format.
func Load[T any](r io.Reader, format string) (*Index[T], error) {
	checked, err := gzip.NewReader(r)
	if err != nil {
		return nil, err
	}
	decoder, ix := gob.NewDecoder(checked), New[T]()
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
