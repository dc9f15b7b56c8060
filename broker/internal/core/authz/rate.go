package authz

import (
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
)

const maxRateCalls = 1_000_000_000

// Periods has the period of each unit of a Rate.
var Periods = map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour, "d": 24 * time.Hour}

// Rate is a rate limit: at most so many calls in any period of its unit.
type Rate struct {
	Calls int
	Unit  string
}

func (r Rate) String() string { return strconv.Itoa(r.Calls) + "/" + r.Unit }

// ParseRates reads limits such as 60/m. It takes one of each unit, since the higher of two would mean nothing.
func ParseRates(texts []string) (rates []Rate, _ error) {
	for _, text := range texts {
		number, unit, _ := strings.Cut(text, "/")
		calls, _ := strconv.Atoi(number) // a bad one is out of range
		rate := Rate{calls, unit}
		if calls < 1 || calls > maxRateCalls || Periods[unit] == 0 || rate.String() != text {
			return nil, fault.New(fault.InvalidArgument, "%.40q is not a rate limit such as 60/m or 5000/d: "+
				"from 1 to %d calls, a slash, and s, m, h or d.", text, maxRateCalls)
		}
		for _, other := range rates {
			if other.Unit == unit {
				return nil, fault.New(fault.InvalidArgument,
					"The rate limits %s and %s have the same period. Keep one of them.", other, rate)
			}
		}
		rates = append(rates, rate)
	}
	return rates, nil
}
