package cli

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// byteSize is a flag that takes 1048576 or 1MiB.
type byteSize int64

func (s *byteSize) Type() string { return "size" }

func (s *byteSize) String() string { return strings.ReplaceAll(humanize.IBytes(uint64(*s)), " ", "") }

func (s *byteSize) Set(text string) error {
	size, err := humanize.ParseBytes(text)
	if err != nil || size > math.MaxInt64 {
		return errors.New("a size is a number of bytes, or one with a unit such as 16MiB")
	}
	*s = byteSize(size)
	return nil
}

// The directions in which a duration counts from now.
const (
	ahead  = 1
	behind = -1
)

// parseTime reads a duration or a date. An empty text is the zero time.
func parseTime(flag, text string, direction int) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if length, err := time.ParseDuration(strings.ToLower(text)); err == nil {
		return time.Now().Add(length * time.Duration(direction)), nil
	}
	if days, ok := parseDays(text); ok {
		return time.Now().AddDate(0, 0, days*direction), nil
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, time.DateOnly} {
		if at, err := time.ParseInLocation(layout, text, time.Local); err == nil && !at.IsZero() {
			return at, nil
		}
	}
	return time.Time{}, fmt.Errorf("%s takes a time such as 90m, 12h or 30d, or a date such as 2030-01-31", flag)
}

func parseDays(text string) (int, bool) {
	count, inDays := strings.CutSuffix(strings.ToLower(text), "d")
	days, err := strconv.ParseUint(count, 10, 16)
	return int(days), inDays && err == nil
}

// duration is a flag that takes 90s or 30d.
type duration time.Duration

func (p *duration) Type() string { return "duration" }

func (p *duration) String() string { return time.Duration(*p).String() }

func (p *duration) Set(text string) error {
	length, err := time.ParseDuration(strings.ToLower(text))
	if days, ok := parseDays(text); ok {
		length = time.Duration(days) * 24 * time.Hour
	} else if err != nil {
		return errors.New("a duration is a number with a unit, such as 90s, 5m, 12h or 30d")
	}
	*p = duration(length)
	return nil
}
