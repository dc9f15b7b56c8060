package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"
)

// makeOwnerFirstUser is a part of turning format 1 into 2. The owner's record becomes that of the first user, an admin.
// It shares no code with package user, whose format may change again.
func makeOwnerFirstUser(ctx context.Context, s Store) error {
	const ownerKey, id = "owner", "user_first"
	const userKey = "user/" + id
	return s.Update(ctx, func(tx Tx) error {
		tx.Raise(Routine)
		owner, err := GetJSON[struct {
			User         string          `json:"user"`
			Password     json.RawMessage `json:"password"`
			SecondFactor []byte          `json:"second_factor"`
			LastStep     int64           `json:"last_step"`
			Links        json.RawMessage `json:"links"`
			SignIns      json.RawMessage `json:"sign_ins"`
			PublicURL    string          `json:"public_url"`
		}](tx, ownerKey)
		if errors.Is(err, ErrNotFound) {
			return nil
		} else if err != nil {
			return err
		}
		user := map[string]any{
			"id": id, "name": "admin", "role": "admin", "created_at": time.Now().UTC().Truncate(time.Second),
			"password": owner.Password, "last_step": owner.LastStep, "links": owner.Links, "sign_ins": owner.SignIns,
		}
		if owner.User != "" {
			user["name"], user["joined"] = owner.User, true
		}
		if owner.SecondFactor != nil {
			// A secret is sealed to its record's key. One that is damaged stays so, until the account is recovered.
			sealer := s.Keyring().Sealer("second factor")
			user["second_factor"] = owner.SecondFactor
			if secret, err := sealer.Open(owner.SecondFactor, ownerKey); err == nil {
				user["second_factor"] = sealer.Seal(secret, userKey)
			}
		}
		return errors.Join(SetJSON(tx, userKey, user), SetJSON(tx, "public-url", owner.PublicURL), tx.Delete(ownerKey))
	})
}
