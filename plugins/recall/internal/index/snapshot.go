package index

import (
	"cmp"
	"compress/gzip"
	"encoding/gob"
	"errors"
	"io"
)

// snapshotHead comes first. Documents, terms and spellings follow one by one, so
// that neither end holds a second copy of the index.
type snapshotHead struct {
	Format                 string
	Docs, Terms, Spellings int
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
	write(snapshotHead{format, len(ix.docs), len(ix.terms), len(ix.spellings)})
	for i := range ix.docs {
		write(&ix.docs[i])
	}
	for _, term := range ix.terms {
		write(term)
	}
	for _, spelling := range ix.spellings {
		write(spelling)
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
	for n := 0; err == nil && n < head.Terms; n++ {
		term := &postings{}
		err = decoder.Decode(term)
		ix.terms[term.Stem] = term
	}
	for err == nil && len(ix.spellings) < head.Spellings {
		var spelling string
		err = decoder.Decode(&spelling)
		ix.addSpelling(spelling)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, checked)
	}
	if err != nil {
		return nil, err
	}
	return ix, nil
}
