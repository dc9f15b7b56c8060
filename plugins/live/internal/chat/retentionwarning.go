package chat

import (
	"context"
	"fmt"

	"github.com/nexusd/nexusd/sdk"
)

// warnOfDeletion says how many messages the owner would lose by lowering a limit.
func (s *Service) warnOfDeletion(ctx context.Context, current, next settings) (string, error) {
	if err := checkSettings(next); err != nil {
		return "", err
	}
	if next.KeepDays >= current.KeepDays && next.KeepMessages >= current.KeepMessages &&
		next.KeepMiB >= current.KeepMiB {
		return "", nil
	}
	stored, _, err := sdk.GetJSON[head](ctx, headKey)
	if err != nil {
		return "", err
	}
	left, err := s.unexpired(ctx, stored, next.KeepDays)
	if err != nil {
		return "", err
	}
	lost := stored.Messages - min(left.Messages, next.KeepMessages)
	amount := fmt.Sprint(lost)
	// Which messages go for their size depends on the threads, so that count is an estimate.
	if limit := int64(next.KeepMiB) << 20; left.Bytes > limit {
		lost = max(lost, stored.Messages-int(int64(left.Messages)*limit/left.Bytes))
		amount = fmt.Sprint("about ", lost)
	}
	if lost == 0 {
		return "", nil
	}
	return fmt.Sprintf("These settings delete %s of the %d stored messages, read or not. There is no undo.", amount,
		stored.Messages), nil
}

// unexpired takes from h the messages that are older than so many days.
func (s *Service) unexpired(ctx context.Context, h head, days int) (head, error) {
	oldest := s.now().AddDate(0, 0, -days)
	for m, err := range scan[messageRecord](ctx, messagePrefix) {
		if err != nil || m.At.After(oldest) {
			return h, err
		}
		_, size := m.entries()
		h.Messages, h.Bytes = h.Messages-1, h.Bytes-size
	}
	return h, nil
}
