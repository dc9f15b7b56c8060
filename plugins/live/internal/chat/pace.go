package chat

import (
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/sdk"
)

// pace counts a request that writes to the disk, as a refused one does too, in the audit log.
func (s *Service) pace(member Member) error {
	if member == Owner() {
		return nil
	}
	perMinute := s.settings.Get().PerMinute
	limiter := rate.NewLimiter(rate.Limit(perMinute)/60, perMinute)
	if known, found := s.paces.LoadOrStore(member.ID, limiter); found && known.(*rate.Limiter).Burst() == perMinute {
		limiter = known.(*rate.Limiter)
	} else if found { // the setting has changed
		s.paces.Store(member.ID, limiter)
	}
	if !limiter.AllowN(s.now(), 1) {
		return sdk.Errorf(sdk.RateLimited,
			"An agent may make %d messages and vault pulls a minute, so this one was refused. "+
				"Wait, and then try again.", perMinute)
	}
	return nil
}
