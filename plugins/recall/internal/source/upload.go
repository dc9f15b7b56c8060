package source

import (
	"encoding/json"
	"io"
	"io/fs"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// maxList bounds an upload's list of files, in bytes.
const maxList = 64 << 20

// Uploaded is a file of an upload.
type Uploaded struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	// Modified is in milliseconds of Unix time.
	Modified int64 `json:"modified"`

	Content *io.SectionReader `json:"-"`
}

// Upload reads what the console's data-pieces sends: a JSON list of files, and then their bytes.
func Upload(upload io.ReaderAt, size int64) (files []Uploaded, err error) {
	errDamaged := sdk.Invalidf("The upload did not arrive whole. Try again.")
	decoder := json.NewDecoder(io.NewSectionReader(upload, 0, min(size, maxList)))
	if decoder.Decode(&files) != nil {
		return nil, errDamaged
	}
	at := decoder.InputOffset()
	for i, file := range files {
		if file.Size < 0 || file.Size > size-at {
			return nil, errDamaged
		}
		files[i].Content = io.NewSectionReader(upload, at, file.Size)
		at += file.Size
	}
	if at != size {
		return nil, errDamaged
	}
	return files, nil
}

// Item is the file as part of a folder.
func (u Uploaded) Item() Item {
	item := Item{Name: u.Name, Open: func() (io.ReadCloser, int64, time.Time, error) {
		return io.NopCloser(u.Content), u.Size, time.UnixMilli(u.Modified), nil
	}}
	if !fs.ValidPath(u.Name) {
		item.Err = sdk.Invalidf("Its path leads out of the folder.")
	}
	return item
}
