package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// The directions in which a period counts from now.
const ahead, behind = 1, -1

// parseTime reads a period or a date. An empty text is the zero time.
func parseTime(flag, text string, direction int) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if period, err := time.ParseDuration(strings.ToLower(text)); err == nil {
		return time.Now().Add(period * time.Duration(direction)), nil
	}
	if count, inDays := strings.CutSuffix(strings.ToLower(text), "d"); inDays {
		if days, err := strconv.ParseUint(count, 10, 16); err == nil {
			return time.Now().AddDate(0, 0, int(days)*direction), nil
		}
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, time.DateOnly} {
		if at, err := time.ParseInLocation(layout, text, time.Local); err == nil && !at.IsZero() {
			return at, nil
		}
	}
	return time.Time{}, fmt.Errorf("%s takes a time such as 90m, 12h or 30d, or a date such as 2030-01-31", flag)
}
