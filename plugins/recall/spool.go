package recall

import (
	"context"
	"io"
	"os"

	"github.com/nexusd/nexusd/sdk"
)

// maxSpool bounds an upload or a zip that is imported, in bytes.
const maxSpool = 2 << 30

var errSpoolFull = sdk.Errorf(sdk.TooLarge, "It is over %d GiB. Import its folders one by one.", maxSpool>>30)

// newSpool returns a file on the broker's disk that has no name, so that not even a crash leaves it behind.
func newSpool(ctx context.Context) (*os.File, error) {
	if err := os.MkdirAll(sdk.CacheDir(ctx), 0o700); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(sdk.CacheDir(ctx), "spool-*")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		_ = file.Close() // it is empty
		return nil, err
	}
	return file, nil
}

// fill copies content to a spool, and returns its size.
func fill(spool *os.File, content io.Reader) (int64, error) {
	size, err := io.Copy(spool, io.LimitReader(content, maxSpool+1))
	if size > maxSpool {
		err = errSpoolFull
	}
	return size, err
}
