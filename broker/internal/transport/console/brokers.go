package console

func showBrokers(r *request) error {
	members, err := r.admin.Members(r.Context())
	if err != nil {
		return err
	}
	return r.show("brokers.html", members)
}
