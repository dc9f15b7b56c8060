package transfer

import (
	"mime"
	"net/http"
	"strconv"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// span is the part of a file that a request's body holds. end and size may be wire.Unknown.
type span struct{ start, end, size int64 }

var contentRange = lazyregexp.New(`^bytes (\d{1,18})-(\d{1,18})/(\d{1,18})$`)

// readSpan also refuses the requests whose body is not the file, though it would pass for one and be saved.
func readSpan(r *http.Request) (span, error) {
	header := r.Header.Get("Content-Range")
	kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	switch offset := r.Header.Get("Upload-Offset"); {
	case r.Method != http.MethodPut || kind == "multipart/form-data":
		return span{}, fault.New(fault.InvalidArgument,
			"This link takes the file itself, not a form, as the body of a PUT: curl -T FILE URL.")
	case header == "" && (offset != "" && offset != "0" || r.Header.Get("Range") != ""):
		return span{}, fault.New(fault.InvalidArgument,
			"To resume, send Content-Range: bytes FIRST-LAST/SIZE, as curl -C OFFSET -T FILE URL does.")
	case header == "" || header == "bytes 0--1/0": // what curl -C - makes of an empty file
		return span{0, r.ContentLength, r.ContentLength}, nil
	}
	var numbers [3]int64
	match := contentRange.FindStringSubmatch(header)
	for i := range len(match) - 1 {
		numbers[i], _ = strconv.ParseInt(match[i+1], 10, 64) // 18 digits fit
	}
	s := span{numbers[0], numbers[1] + 1, numbers[2]}
	if s.start >= s.end || s.end > s.size {
		return s, fault.New(fault.InvalidArgument, "Content-Range must be bytes FIRST-LAST/SIZE, within the file.")
	}
	if r.ContentLength >= 0 && r.ContentLength != s.end-s.start {
		return s, errNotItsRange
	}
	return s, nil
}

var errNotItsRange = fault.New(fault.InvalidArgument, "The body's length is not that of its Content-Range.")
